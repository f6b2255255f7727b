"""What a sweep gives its user: the ranking, the best config, and TensorBoard's HParams tab.

All is derived from sweep.json and written idempotently, so each run completes whatever a kill cut short.
"""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

from estimator import storage
from estimator.config import Config
from estimator.config.document import BEST_HEADER
from estimator.errors import is_number
from estimator.loggers.tensorboard import TensorBoard
from estimator.search.sweep.definition import Definition
from estimator.search.sweep.record import State, Trial
from estimator.search.sweep.space import to_text

BEST = "best.yaml"
CURVES = "score"


def ranked(definition: Definition, trials: Iterable[Trial]) -> list[Trial]:
    """Returns the trials by state, completed ones first, and within each state by score."""
    sign = 1 if definition.minimize else -1
    return sorted(trials, key=lambda t: (get_args(State).index(t.state), sign * t.metrics.get(definition.metric, 0)))


def write_best(definition: Definition, trials: Iterable[Trial]) -> Path | None:
    """Writes the config of the best completed trial, if there is one. Its model_dir is that trial's."""
    best = next((trial for trial in ranked(definition, trials) if trial.state == "completed"), None)
    if best is None:
        return None
    path = definition.folder / BEST
    config = Config(definition.tree(best.values, definition.folder / best.name))
    content = config.to_yaml(definition.folder, BEST_HEADER).encode()
    if not path.exists() or path.read_bytes() != content:
        storage.write_atomically(path, content)
    return path


def log_hparams(definition: Definition, trial: Trial) -> None:
    """Adds an ended trial to the HParams tab. A separate run makes it show the best metrics, not the last."""
    row: dict[str, Any] = {"state": trial.state}
    for (key, parameter), label in zip(definition.space.parameters.items(), labels(definition), strict=True):
        value = trial.values[key]
        row[label] = value if all(map(is_number, [value, *parameter.examples()])) else to_text(value)
    with contextlib.closing(TensorBoard(definition.folder / trial.name, None)) as summaries:
        summaries.hparams(trial.name, row, CURVES)
        summaries.scalars(trial.step or 0, trial.metrics, CURVES)


def labels(definition: Definition) -> Sequence[str]:
    """Returns a heading for each parameter: its last word, or the whole key if that would be unclear."""
    keys = list(definition.space.parameters)
    words = [key.rpartition(".")[2] for key in keys]
    vague = {"type", "path", "input", "trial", "state", "step", definition.metric}
    return [
        key if word in vague or word.isdecimal() or words.count(word) > 1 else word
        for key, word in zip(keys, words, strict=True)
    ]


def describe(definition: Definition, trial: Trial) -> list[str]:
    """Returns a trial's values in the order of `labels`, short enough for a table."""
    return [to_text(trial.values[key], digits=5) for key in definition.space.parameters]
