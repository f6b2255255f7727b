"""The config that `estimator init` writes for a table."""

import dataclasses
import logging
import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from estimator import storage
from estimator.config import annotations, read_options
from estimator.config.resolved import Dumper
from estimator.data import Dataset, formats
from estimator.data.files import BadRowError
from estimator.errors import ConfigError, DataError
from estimator.tabular.audit import audit
from estimator.tabular.recipe import Task, notes_on_plan, plan_for

_MOST_CLASSES = 20  # Whole numbers with more values than this are taken for a quantity.
_NOT_OPTIONS = ("path", "label", "batch_size", "shuffle", "num_epochs", "split", "split_group", "split_time")
# How the command takes what a reader's error asks for.
_EXAMPLES = {
    "encoding": "encoding=cp1252",
    "delimiter": "'delimiter=;'",
    "decimal": "decimal=,",
    "sheet": "sheet=NAME",
    "skip_rows": "skip_rows=2",
    "names": "'names=[FIRST, SECOND]'",
    "na_values": "'na_values=[WORD]'",
    "exclude": "'exclude=[COLUMN]'",
    "type": "'types={COLUMN: TYPE}'",
}
_ASKS_FOR = re.compile(rf"(?:\b(?:[Ss]et|or|in|with|its|the)|separator,) ({'|'.join(_EXAMPLES)})s?\b(?! mark)")
_NO_SPLIT = (
    "# split_group: customer  # Name a column whose rows belong together, or one that orders them as split_time."
)

_CONFIG = """\
# Paths are relative to this file. Any key can be changed for one run, as in:
#   estimator train experiment.yaml estimator.folds=10 model_dir=ten-folds
model_dir: run
run_config: {{tf_random_seed: 1, keep_checkpoint_max: 1, on_change: restart}}  # An edit starts a new run.

estimator:
  type: Ensemble  # Trains each member on each fold, stops it early on the rest, and blends them.
  folds: {folds}
  {split}
  members:
{members}

train:
  input:
{input}
  max_steps: {max_steps}  # For each member and fold.

# The scores are out of fold. To score rows that training never saw, add:
# eval: {{input: {{type: {type}, path: test{suffix}, label: ...}}}}

export: {{}}  # To run/export, for `estimator predict` and `estimator serve`.
"""

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Recipe:
    text: str
    notes: list[str]  # What was decided, for the user to check.


def for_table(path: Path, label: str, task: Task | None, folder: Path, assignments: Sequence[str] = ()) -> Recipe:
    """Reads the whole table, so that what is wrong with it is found now.

    `folder` is where the config will be, and `assignments` are the reader's options, each as `key=value`.
    """
    if (table_format := formats.table_format(path)) is None or table_format.read is None:
        known = ", ".join(each.suffixes[0] for each in formats.FORMATS.values() if each.suffixes)
        raise ConfigError(f"--data must be a table ({known}), but is {path.name}.")
    name = next(name for name, each in formats.FORMATS.items() if each is table_format)
    parameters = annotations.parameters(table_format.read)[0]
    allowed = {key: each for key, each in parameters.items() if key not in _NOT_OPTIONS}
    options = {"label": label} | read_options.parse(
        assignments, allowed, f"init takes only options for reading {name}."
    )
    table = _read(table_format.read, path, options)
    labels = np.concatenate([labels for _, labels in table])
    task, notes = choose_task(labels, label, task)
    findings = audit(table)
    notes += findings.notes
    if findings.exclude:
        options["exclude"] = [*(options.get("exclude") or ()), *findings.exclude]
    notes += notes_on_plan()

    plan = plan_for(task, len(labels), len(set(labels.ravel().tolist())) if task == "classification" else 0)
    options = {"type": name, "path": storage.relative(path, folder), **options, "batch_size": plan.batch_size}
    members = yaml.dump(plan.members, Dumper=Dumper, default_flow_style=None, sort_keys=False)
    text = _CONFIG.format(
        folds=plan.folds,
        split=f"split_time: {_one_line(findings.split_time)}" if findings.split_time else _NO_SPLIT,
        members=textwrap.indent(members, "    ").rstrip(),
        max_steps=plan.max_steps,
        input="\n".join(f"    {key}: {_one_line(value)}" for key, value in options.items()),
        type=name,
        suffix=table_format.suffixes[0],
    )
    return Recipe(text, notes)


def _read(reader: Any, path: Path, options: dict[str, Any]) -> Dataset:
    """A few rows with no label or a stray word are common, so they are passed over, with a warning."""
    try:
        table: Dataset = reader(path, **options, batch_size=4096)
    except BadRowError as error:
        if "skip_bad_rows" in options:
            raise
        _log.warning("%s The config sets it.", error)
        options["skip_bad_rows"] = True
        return _read(reader, path, options)
    except DataError as error:
        if not (asked := _ASKS_FOR.findall(str(error))):
            raise
        examples = " or ".join(_EXAMPLES[name] for name in dict.fromkeys(asked))
        raise DataError(f"{error}\nAdd it to this command, as in: {examples}") from error
    return table


def choose_task(labels: np.ndarray, name: str, task: Task | None, option: str = "--task {}") -> tuple[Task, list[str]]:
    """Returns the task and a note on it. `option` spells how the user would name another."""
    is_number = labels.dtype.kind in "iuf"
    count = len(set(labels.ravel().tolist()))
    is_whole = not is_number or bool((labels == np.round(labels)).all())
    if count < 2:
        raise DataError(f"Every row has the same {name!r}, so there is nothing to learn.")
    if task == "regression" and labels.dtype.kind not in "iufb":
        raise DataError(f"Regression needs numbers, but {name!r} holds values such as {labels.tolist()[0]!r}.")
    if task == "classification" and not is_whole:
        raise DataError(
            f"A class is text or a whole number, but {name!r} holds fractions. Use {option.format('regression')}."
        )
    if not is_number and count > max(_MOST_CLASSES, len(labels) / 2) and task is None:
        raise DataError(
            f"{name!r} is text with {count:,} different values in {len(labels):,} rows, too many to be classes. "
            f"If it should hold numbers, correct those that are not. To go on, add {option.format('classification')}."
        )
    are_classes = not is_number or (is_whole and count <= min(_MOST_CLASSES, max(2, len(labels) / 5)))
    chosen: Task = task or ("classification" if are_classes else "regression")
    what = f"one of the {count:,} classes of {name!r}" if chosen == "classification" else f"{name!r} as a number"
    note = f"It learns to predict {what}, from {len(labels):,} rows."
    if task is None and is_number and is_whole and 2 < count <= 5 * _MOST_CLASSES:
        note += f" If that is wrong, give {option.format('regression' if are_classes else 'classification')}."
    return chosen, [note]


def _one_line(value: Any) -> str:
    """Returns YAML in which text is quoted if it would otherwise read as anything else."""
    style = None if str(value).isprintable() and "\\" not in str(value) else '"'
    options: Any = {"default_flow_style": True, "default_style": style, "allow_unicode": True, "width": math.inf}
    return str(yaml.dump([value], Dumper=Dumper, **options)).strip()[1:-1]
