"""The config that `estimator init` writes for a table."""

import dataclasses
import logging
import math
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from estimator import storage
from estimator.config.resolved import Dumper
from estimator.data import Dataset, formats
from estimator.data.files import BadRowError
from estimator.errors import ConfigError, DataError
from estimator.tabular.recipe import Task, has_trees, plan_for

_MOST_CLASSES = 20  # Whole numbers with more values than this are taken for a quantity.
_ID_NAME = re.compile(r"(^|[\W_])(?i:id|index|key|row|rownames)$|[a-z](Id|ID)$|^Unnamed: 0$")
_FEWEST_ID_ROWS = 30

_CONFIG = """\
# Paths are relative to this file. Any key can be changed for one run, as in:
#   estimator train experiment.yaml estimator.folds=10 model_dir=ten-folds
model_dir: run
run_config: {{tf_random_seed: 1, keep_checkpoint_max: 1, on_change: restart}}  # An edit starts a new run.

estimator:
  type: Ensemble  # Trains each member on each fold, stops it early on the rest, and blends them.
  folds: {folds}
  # split_group: customer  # Name a column whose rows belong together, or one that orders them as split_time.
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


def for_table(path: Path, label: str, task: Task | None, folder: Path) -> Recipe:
    """Reads the whole table, so that what is wrong with it is found now. `folder` is where the config will be."""
    if (table_format := formats.table_format(path)) is None or table_format.read is None:
        known = ", ".join(each.suffixes[0] for each in formats.FORMATS.values() if each.suffixes)
        raise ConfigError(f"--data must be a table ({known}), but is {path.name}.")
    name = next(name for name, each in formats.FORMATS.items() if each is table_format)
    options: dict[str, Any] = {"type": name, "path": storage.relative(path, folder), "label": label}
    labels, ids = _labels_and_ids(_read(table_format.read, path, options))
    task, notes = _choose_task(labels, label, task)
    if ids:
        options["exclude"] = ids
        notes.append(f"It leaves out what looks like an id or a row number: {', '.join(map(repr, ids))}.")
    if not has_trees():
        notes.append("It has no boosted trees, which lower the error on most tables. They need the extra `trees`.")

    plan = plan_for(task, len(labels), len(set(labels.ravel().tolist())) if task == "classification" else 0)
    options["batch_size"] = plan.batch_size
    members = yaml.dump(plan.members, Dumper=Dumper, default_flow_style=None, sort_keys=False)
    text = _CONFIG.format(
        folds=plan.folds,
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
        table: Dataset = reader(path, label=options["label"], batch_size=4096)
    except BadRowError as error:
        _log.warning("%s The config sets it.", error)
        table = reader(path, label=options["label"], batch_size=4096, skip_bad_rows=True)
        options["skip_bad_rows"] = True
    return table


def _labels_and_ids(table: Dataset) -> tuple[np.ndarray, list[str]]:
    """Returns the labels, and the columns of whole numbers that only name rows. In a sorted file they would leak."""
    labels = []
    suspects: dict[str, list[np.ndarray]] = {}
    for features, batch in table:
        labels.append(batch)
        for name, column in features.items():
            if _ID_NAME.search(name) and isinstance(column, np.ndarray) and column.dtype.kind in "iu":
                suspects.setdefault(name, []).append(column.ravel())
    rows = sum(map(len, labels))
    ids = [name for name, parts in suspects.items() if len(np.unique(np.concatenate(parts))) == rows >= _FEWEST_ID_ROWS]
    return np.concatenate(labels), ids


def _choose_task(labels: np.ndarray, name: str, task: Task | None) -> tuple[Task, list[str]]:
    is_number = labels.dtype.kind in "iuf"
    count = len(set(labels.ravel().tolist()))
    is_whole = not is_number or bool((labels == np.round(labels)).all())
    if count < 2:
        raise DataError(f"Every row has the same {name!r}, so there is nothing to learn.")
    if task == "regression" and labels.dtype.kind not in "iufb":
        raise DataError(f"Regression needs numbers, but {name!r} holds values such as {labels.tolist()[0]!r}.")
    if task == "classification" and not is_whole:
        raise DataError(f"A class is text or a whole number, but {name!r} holds fractions. Use --task regression.")
    if not is_number and count > max(_MOST_CLASSES, len(labels) / 2) and task is None:
        raise DataError(
            f"{name!r} is text with {count:,} different values in {len(labels):,} rows, too many to be classes. "
            "If it should hold numbers, correct the cells that do not. To go on, add --task classification."
        )
    are_classes = not is_number or (is_whole and count <= min(_MOST_CLASSES, max(2, len(labels) / 5)))
    chosen: Task = task or ("classification" if are_classes else "regression")
    what = f"one of the {count:,} classes of {name!r}" if chosen == "classification" else f"{name!r} as a number"
    note = f"It learns to predict {what}, from {len(labels):,} rows."
    if task is None and is_number and is_whole and 2 < count <= 5 * _MOST_CLASSES:
        note += f" If that is wrong, give --task {'regression' if are_classes else 'classification'}."
    return chosen, [note]


def _one_line(value: Any) -> str:
    """Returns YAML in which text is quoted if it would otherwise read as anything else."""
    style = None if str(value).isprintable() and "\\" not in str(value) else '"'
    options: Any = {"default_flow_style": True, "default_style": style, "allow_unicode": True, "width": math.inf}
    return str(yaml.dump([value], Dumper=Dumper, **options)).strip()[1:-1]
