"""What a sweep does after an edit. It ranks trials together only if today's config would give each of them again."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from estimator.errors import SetupChanged
from estimator.run import Change, Run, Setup
from estimator.run.setup import settings
from estimator.run.setup.changes import UNSET
from estimator.search.sweep import results, setups
from estimator.search.sweep.definition import Definition
from estimator.search.sweep.record import FILE_NAME, Record, Trial
from estimator.search.sweep.space import to_text

_CONFIG = "the config"
_OWN_FILES = re.compile(rf"trial-\d+|{re.escape(FILE_NAME)}|{re.escape(results.BEST)}")
_RESTART = (
    "To start the sweep afresh, give --on-change restart, or on_change: restart in run_config. "
    "The old one then moves to the subfolder `previous` of model_dir. Or undo the changes, or use another model_dir."
)
_CONTINUE = "To train all its trials on, give --on-change continue."

_log = logging.getLogger(__name__)


def settled_record(definition: Definition) -> Record:
    """Returns the record to go on with, once `on_change` has had its way. Hold the sweep's lock first."""
    parent = Run(definition.folder.parent)
    if parent.unfinished_move(definition.folder.name):
        parent.move_to_previous(_OWN_FILES, definition.folder.name)
    record = Record(definition.folder)
    begun = [trial for trial in record.trials if trial.has_ended or _has_saved(Run(definition.folder / trial.name))]
    changes = find(definition, record, begun or record.trials)
    can_continue = all(map(_is_longer, changes))

    if changes and not begun:  # The edit probably mends what made the trials fail.
        record.clear()
    elif changes and definition.settings.on_change == "restart":
        _restart(definition, parent, changes)
        record.clear()
    elif changes and not (definition.settings.on_change == "continue" and can_continue):
        opening = f"New trials could not be ranked with those in {definition.folder}, which were run otherwise:"
        raise SetupChanged.listing(opening, changes, [_RESTART, _CONTINUE] if can_continue else [_RESTART])
    record.constants = definition.constants()
    if changes and record.trials:
        _reopen(definition, record)
    return record


def find(definition: Definition, record: Record, trials: Sequence[Trial]) -> list[Change]:
    """Returns how today's config, data and code differ from those of these trials."""
    if not trials:
        return []
    saved = {
        each.name: record.setups.get(each.name) or setups.of_run(Run(definition.folder / each.name)) for each in trials
    }
    found = _in_config(record.constants, definition, [each for each in saved.values() if each.is_partial])
    if record.constants.get("sweep.parameters") == sorted(definition.space.parameters):
        for trial in trials:
            if today := definition.setup(trial, saved[trial.name]):
                found += setups.edits(saved[trial.name], today)
    return list({(change.owner, change.key): change for change in reversed(found)}.values())[::-1]


def _in_config(constants: Mapping[str, Any], definition: Definition, old: Sequence[Setup]) -> list[Change]:
    """Compares the config's text where setups cannot tell, as for the `old` trials of version 0.1."""
    knows_files = all(each.settings[setups.SCORED_ROWS] for each in old)

    def counts(key: str) -> bool:
        if key.startswith("sweep."):
            return True
        if ".input" in key and not definition.has_only_datasets:
            return True
        is_known_file = ".input.path" in key and (knows_files or key.startswith("train."))
        return bool(old) and not is_known_file

    before, now = (
        {key: os.path.basename(to_text(value)) for key, value in each.items() if counts(key)}
        for each in (constants, definition.constants())
    )
    changes = [Change(_CONFIG, *change) for change in settings.compare(before, now)]
    # Version 0.1 minimised without being told to, so it is no edit to say so.
    return [each for each in changes if not (each.key.endswith("minimize") and (each.old, each.new) == (UNSET, "true"))]


def _has_saved(run: Run) -> bool:
    return any(each.latest() for each in run.with_children())


def _is_longer(change: Change) -> bool:
    """Only more steps can be given to the trials that have run, so that they end as they would have in a new sweep."""
    are_counts = change.old.isdecimal() and change.new.isdecimal()
    return change.key in ("max_steps", "train.max_steps") and are_counts and int(change.new) > int(change.old)


def _reopen(definition: Definition, record: Record) -> None:
    for trial in record.trials:
        if today := definition.setup(trial, record.setups.get(trial.name)):
            record.setups[trial.name] = today
        if trial.state == "completed":
            Run(definition.folder / trial.name).clear_curves(results.CURVES)
            record.trials[trial.number] = Trial(trial.number, trial.values)
    record.save()


def _restart(definition: Definition, parent: Run, changes: Sequence[Change]) -> None:
    if parent.unfinished_move():  # That of a run beside the sweep, whose folder must stay the last until it is done.
        with parent.locked():
            parent.move_to_previous()
    folder = parent.move_to_previous(_OWN_FILES, definition.folder.name)
    listed = "".join(f"\n  {change}" for change in changes)
    _log.info("Starting afresh, as this is another sweep:%s\nThe old one is now in %s.", listed, folder)
