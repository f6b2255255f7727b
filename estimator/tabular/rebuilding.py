"""A canned model as JSON data, and back. Such data can name one of the canned models, but never code to import."""

from collections.abc import Mapping
from typing import Any

from estimator.errors import ConfigError
from estimator.estimator import Estimator
from estimator.model.registry import READY_MADE, ready_made
from estimator.tabular.columns.base import from_plain


def described(model: Estimator) -> dict[str, Any] | None:
    """Returns what `rebuild` takes, or None if it would take the user's code."""
    arguments = model.export_arguments()
    return None if arguments is None else {"name": type(model).__name__, "arguments": arguments}


def rebuild(name: str, arguments: Mapping[str, Any], **others: Any) -> Estimator:
    if name not in READY_MADE:
        raise ConfigError(f"The export holds a {name}, which this release lacks. Upgrade estimator-kit.")
    built = {
        key: [rebuild(**member) for member in value] if key == "members" else from_plain(value)
        for key, value in arguments.items()
    }
    model: Estimator = ready_made(name)(**built, **others)
    return model
