"""Records how a run is set up, and says in one line each what has changed since its checkpoint."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from estimator.data import Cursor
from estimator.distribute import input_sharding
from estimator.model.protocol import Model
from estimator.run.setup import code, settings
from estimator.training import monitor_state, old_settings
from estimator.training.run_info import RunInfo
from monitors import BaseMonitor, ProgressBar
from monitors.announcing import announce

Kind = Literal["seed", "data", "setting", "code", "versions", "threads", "workers"]

HISTORY_LIMIT = 100
TRAINING_ONLY = (
    *("optimizer", "scheduler", "scheduler_interval", "gradient_clip_norm", "accumulate_steps", "ema_decay"),
    *("weight_column_name", "dropout", "class_weight"),
)

# The owners in `RunInfo.setup`. All others are monitors, by their keys.
_MODEL, _CONFIG, _FIT, _INPUT = _OWNERS = "the model", "RunConfig", "fit", "the input"
_TYPE = "(type)"
_SEED = "tf_random_seed"
_LIMITS = ("max_steps", "num_epochs")
_NOT_IN_CONFIG = ("master", "evaluation_master", "model_dir", "loggers", _SEED)  # Places, and a seed that may be drawn.
_INEXACT = "Training goes on, but will not match an unbroken run bit for bit."

_log = logging.getLogger(__name__)


class _Change(NamedTuple):
    kind: Kind
    text: str
    owner: str = ""
    key: str = ""
    is_after_training: bool = False  # Such as a decision threshold, which applies to weights as they are.

    @property
    def is_limit(self) -> bool:
        """Whether it changes no step, as when it only moves the end of the run."""
        return self.is_after_training or (self.owner in (_FIT, _INPUT) and self.key in _LIMITS)


def adopt(
    info: RunInfo,
    step: int,
    model: Model,
    monitors: Mapping[str, BaseMonitor],
    fit_arguments: Mapping[str, Any],
    cursor: Cursor | None,
    workers: int,
    *,
    training: bool,
) -> None:
    """Says how this `fit` differs from the one that `info` describes, and records today's setup there.

    Every worker calls it, once the input is at its saved position. `training` is False if there is no step to take.
    """
    if not model.config.is_chief:
        info.workers = workers
        return
    today = _describe_run(info, model, monitors, fit_arguments, cursor, workers)
    found = _marked(_compare(info, today), model) if step else []
    is_looping = "_has_adopted" in vars(model)
    said = _said(model)
    vars(model)["_has_adopted"] = True
    news = []
    for change in found:
        is_routine = is_looping and change.owner in (_FIT, _INPUT)
        is_repeated = not training and change.text in said
        if not (is_routine or is_repeated or _is_said_elsewhere(change, found, model, cursor, training)):
            news.append(change)
        said.add(change.text)
        if training and not change.is_limit:
            note(info, step, change.kind, change.text)
    for change in news:
        _tell(change, training)
    if not training and not all(change.is_limit for change in news):
        _log.warning("To train with these changes, use another model_dir, or let this run go on for more steps.")
    for name in ("settings", "setup", "code", "versions", "threads", "workers", "virtual_workers"):
        setattr(info, name, getattr(today, name))


def warn_if_changed(info: RunInfo, model: Model, *, predicting: bool = False) -> None:
    """Warns of the model's settings and code that differ from a checkpoint's, each once for a model object.

    `predicting` leaves out the settings that bear on no prediction, such as the optimizer.
    """
    if not info.settings or not (model.config.is_chief or model.config.task_type == "evaluator"):
        return
    today = _describe_model(info.seed, model)
    said = _said(model)
    found = [change for change in _marked(_compare_settings(info, today), model) if change.owner == _MODEL]
    for change in [*found, *_compare_code(info, today)]:
        if change.text not in said and not (predicting and change.key.partition(".")[0].endswith(TRAINING_ONLY)):
            said.add(change.text)
            _tell(change, training=False)


def model_key(model: Model) -> dict[str, Any]:
    """Returns JSON data that changes with the model's settings and code."""
    today = _describe_model(0, model)
    return {"settings": today.setup[_MODEL], "code": today.code}


def note(info: RunInfo, step: int, kind: Kind, text: str) -> None:
    """Adds to the history a change that holds for the steps after `step`. The oldest entries make room."""
    if (entry := {"step": step, "kind": kind, "text": text}) not in info.history:
        info.history = [*info.history, entry][-HISTORY_LIMIT:]


def differences(a: RunInfo, b: RunInfo) -> list[tuple[Kind, str]]:
    """Returns how `b` differs from `a`, as far as both have it on record. Where a run ends is no difference."""
    found: list[tuple[Kind, str]] = [(each.kind, each.text) for each in _compare(a, b) if not each.is_limit]
    if a.seed != b.seed and all(kind != "seed" for kind, _ in found):
        found.insert(0, ("seed", _changed(_CONFIG, _SEED, a.seed, b.seed)))
    checksums = {a.input_checksum, b.input_checksum}
    if a.input != b.input or (len(checksums) > 1 and None not in checksums):
        found.append(("data", "The training input differs"))
    return found


def since(then: RunInfo, start: int, model: Model, cursor: Cursor) -> list[str]:
    """Returns why this model and input may not repeat the steps after `start`, of a run that `then` describes."""
    today = _describe_run(then, model, {}, {}, cursor, then.workers)
    today.input = cursor.identity
    today.input_checksum = cursor.checksum
    ours = (_MODEL, _INPUT)  # Monitors and RunConfig have no part in a replay.
    before, now = (dataclasses.replace(i, setup={k: v for k, v in i.setup.items() if k in ours}) for i in (then, today))
    edits = [each for each in then.history if each["step"] > start and "skip_steps" not in each["text"]]
    during = [f"In the run, after step {each['step']}: {each['text']}" for each in edits]
    return during + [f"Since the run: {text}" for _, text in differences(before, now)]


def subject(text: str) -> str:
    """Returns what a change is about, without the values, so that two changes of one thing can be matched."""
    if text.startswith(("The training input", "The checkpoint is from")):
        return text[:18]
    return re.sub(r"(: [^:]* -> .*| from .* to .*| was (added|removed))$", "", text)


def as_difference(text: str) -> str:
    """Rewords a change over time as a difference between two runs."""
    text = re.sub(r"The checkpoint is from (\d+) worker\(s\), and there are now (\d+)", r"\1 against \2 workers", text)
    text = re.sub(r" was (added|removed)$", " is in only one of them", text.replace(" -> ", " against "))
    text = re.sub(r" changed from (.*) to ", r" differs: \1 against ", text.removeprefix("Changed in "))
    return text.replace(" changed", " differs", 1)


def _marked(found: Iterator[_Change], model: Model) -> list[_Change]:
    names = getattr(model, "_applied_after_training", ())
    return [each._replace(is_after_training=each.owner == _MODEL and each.key in names) for each in found]


def _said(model: Model) -> set[str]:
    said: set[str] = vars(model).setdefault("_changes_said", set())
    return said


def _describe_model(seed: int, model: Model) -> RunInfo:
    name = type(model).__name__
    arguments = settings.arguments_of(model)
    return RunInfo(
        seed,
        settings={name: old_settings.settings_of(model)},
        setup={_MODEL: settings.describe(arguments) | {_TYPE: name}},
        code=code.fingerprint(model, arguments),
        versions=code.versions(model),
    )


def _describe_run(
    info: RunInfo,
    model: Model,
    monitors: Mapping[str, BaseMonitor],
    fit_arguments: Mapping[str, Any],
    cursor: Cursor | None,
    workers: int,
) -> RunInfo:
    today = _describe_model(info.seed, model)
    config = model.config
    today.threads = code.threads(model)
    today.workers = workers
    today.virtual_workers = config.virtual_workers
    names = [field.name for field in dataclasses.fields(config) if field.init and field.name not in _NOT_IN_CONFIG]
    today.settings[_CONFIG] = {_SEED: str(info.seed)}
    today.setup[_CONFIG] = settings.describe({name: getattr(config, name) for name in names})
    today.setup[_FIT] = settings.describe(fit_arguments)
    if options := input_sharding.settings_of(cursor):
        today.setup[_INPUT] = settings.describe(options)
    elif cursor is None and _INPUT in info.setup:
        today.setup[_INPUT] = info.setup[_INPUT]

    defaults = {key: _describe_monitor(each) for key, each in monitor_state.assemble([], config).items()}
    for key, monitor in monitors.items():
        if not getattr(monitor, "_unlisted", False):
            today.settings[key] = old_settings.settings_of(monitor)
            # RunConfig speaks for the default monitors, and the command line adds a ProgressBar of its own accord.
            if (described := _describe_monitor(monitor)) != defaults.get(key) and type(monitor) is not ProgressBar:
                today.setup[key] = described
    return today


def _describe_monitor(monitor: BaseMonitor) -> dict[str, str]:
    arguments = settings.arguments_of(monitor)
    if "save_steps" in arguments:  # SummarySaver's name for it.
        arguments.pop("every_n_steps", None)
    return settings.describe(arguments)


def _compare(before: RunInfo, now: RunInfo) -> Iterator[_Change]:
    old, new = (each.settings.get(_CONFIG, {}).get(_SEED) for each in (before, now))
    if old and new and old != new:
        yield _Change("seed", _changed(_CONFIG, _SEED, old, new))
    yield from _compare_settings(before, now)
    yield from _compare_code(before, now)
    for name, version in now.versions.items():
        if before.versions.get(name, version) != version:
            yield _Change("versions", f"The version of {name} changed: {before.versions[name]} -> {version}")
    # A launcher shares out the cores, so another number of workers explains another number of threads.
    if before.workers != now.workers and not (before.virtual_workers or now.virtual_workers):
        text = f"The checkpoint is from {before.workers} worker(s), and there are now {now.workers}"
        yield _Change("workers", text)
    elif before.threads and now.threads and before.threads != now.threads:
        yield _Change("threads", f"The number of threads changed: {before.threads} -> {now.threads}")


def _compare_settings(before: RunInfo, now: RunInfo) -> Iterator[_Change]:
    if not before.setup or not now.setup:
        yield from _compare_first_release(before, now)
        if before.virtual_workers != now.virtual_workers:
            yield _Change("workers", _changed(_CONFIG, "virtual_workers", before.virtual_workers, now.virtual_workers))
        return
    before = dataclasses.replace(before, setup=_under_new_keys(before.setup, now.setup))
    for owner in now.setup | before.setup:
        if owner in before.setup and owner in now.setup:
            for key, old, new in _edits(owner, before, now):
                if owner == _INPUT and key in ("batch_size", "num_epochs"):  # As its cursor words it.
                    yield _Change("setting", f"The input's {key} changed from {old} to {new}", owner, key)
                else:
                    name = now.setup[_MODEL][_TYPE] if owner == _MODEL and key != _TYPE else owner
                    kind: Kind = "workers" if (owner, key) == (_CONFIG, "virtual_workers") else "setting"
                    yield _Change(kind, _changed(name, key.strip("()"), old, new), owner, key)
        elif owner not in _OWNERS:
            yield _Change("setting", f"The monitor {owner} was {'added' if owner in now.setup else 'removed'}", owner)


def _under_new_keys(before: dict[str, dict[str, str]], now: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """A monitor's key says what it measures. One that measures something else now is changed, and not replaced."""
    renamed = dict(before)
    for new in (key for key in now if key not in before):
        gone = (key for key in renamed if key not in now and key.partition("(")[0] == new.partition("(")[0])
        if (old := next(gone, None)) and settings.compare(before[old], now[new]):
            renamed[new] = renamed.pop(old)
    return renamed


def _edits(owner: str, before: RunInfo, now: RunInfo) -> list[tuple[str, str, str]]:
    """Returns an owner's changed settings, less those that only follow from another change."""
    found = settings.compare(before.setup[owner], now.setup[owner])
    keys = {key for key, _, _ in found}
    if _TYPE in keys or owner == _INPUT:  # A Dataset and a DataLoader have different options, too.
        found = [edit for edit in found if settings.UNSET not in edit]
    if owner == _CONFIG and {"save_checkpoints_secs", "save_checkpoints_steps"} <= keys:
        found = [(key, old, new) for key, old, new in found if not (key.startswith("save_check") and new == "None")]
    if owner == _FIT and all("num_epochs" in each.setup.get(_INPUT, ()) for each in (before, now)):
        found = [edit for edit in found if edit[0] != "num_epochs"]  # A Dataset counts fit's epochs in its own.
    if owner == _MODEL and before.versions.get("optax") != now.versions.get("optax"):  # Its closures may be others.
        found = [edit for edit in found if edit[0] != "optimizer" and settings.UNSET not in edit]
    return found


def _compare_first_release(before: RunInfo, now: RunInfo) -> Iterator[_Change]:
    """Its checkpoints have only some of the settings, so one that is missing says nothing."""
    model = (now.setup or before.setup).get(_MODEL, {}).get(_TYPE)
    for owner, values in now.settings.items():
        old = before.settings.get(owner, {})
        for key, new in values.items():
            is_double = key.startswith("network.") and key.removeprefix("network.") in values  # A canned model's.
            is_double |= key == "every_n_steps" and "save_steps" in values
            if old.get(key, new) != new and owner not in (_CONFIG, "KeepConfig") and not is_double:
                text = _changed(owner, key, *map(settings.shortened, (old[key], new)))
                yield _Change("setting", text, _MODEL if owner == model else owner, key)


def _compare_code(before: RunInfo, now: RunInfo) -> Iterator[_Change]:
    if before.code.get(code.INTERPRETER) != now.code.get(code.INTERPRETER):
        return  # Another Python compiles the same source to other bytecode.
    for name, new in now.code.items():
        if (old := before.code.get(name, new)) != new:
            short = name.removeprefix("value ")
            values = f": {old} -> {new}" if short != name and "#" not in old + new else ""
            yield _Change("code", f"The model's code changed in {short}{values}", key=short)


def _changed(owner: str, key: str, old: object, new: object) -> str:
    return f"Changed in {owner}: {key}: {old} -> {new}"


def _is_said_elsewhere(
    change: _Change, found: list[_Change], model: Model, cursor: Cursor | None, training: bool
) -> bool:
    keys = {(each.owner, each.key) for each in found}
    if change.owner == _INPUT and change.key in ("batch_size", "num_epochs") and cursor:
        position = cursor.state_dict()
        return "offset" in position and bool(position["epoch"] or position["offset"])  # A Dataset's cursor said it.
    if change.owner == _CONFIG and change.key == "num_cores":
        return any(each.kind == "threads" for each in found)
    if training and change.owner == _MODEL and "torch" in code.back_end(model):
        # Updater compares the options of the optimizer itself, as long as its type is the same.
        is_option = change.key.startswith("optimizer.") and "None" not in change.text
        return is_option and (_MODEL, "optimizer") not in keys
    return False


def _tell(change: _Change, training: bool) -> None:
    if change.is_limit:
        announce(_log, f"{change.text}.")
    elif not training:
        what = "code" if change.kind == "code" else "value" if change.key or change.kind == "seed" else "setup"
        _log.warning("%s. The weights were trained with the old %s.", change.text, what)
    elif change.kind in ("setting", "seed"):
        announce(_log, f"{change.text}. This holds from now on.")
    else:
        _log.warning("%s. %s", change.text, _INEXACT)
