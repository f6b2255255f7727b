"""What a trial's score is a function of: the Setup of its run, and the data and the code that score it."""

import contextlib
import dataclasses
from typing import Any

from estimator.data import Dataset, InputFn, open_cursor
from estimator.data.checksum import is_same
from estimator.data.dataset import for_training
from estimator.estimator import Estimator
from estimator.experiment import Experiment
from estimator.model import loading
from estimator.run import Change, Progress, Run, Setup
from estimator.run.checkpoints.format import Checkpoint
from estimator.run.setup import code, settings
from estimator.run.setup.changes import FIT, INPUT_CODE, RUN_CONFIG, SCORE_CODE, SEED, Effect
from estimator.training import describe, directions
from estimator.training.monitor_set import MonitorSet
from estimator.training.validation_data import checksum_of
from monitors import BUILT_IN, EarlyStopping, NanLoss, StopAtStep, ValidationMonitor
from monitors.validation import validators

SCORED_ROWS = "the rows that score the trials"  # The owner of each such input's checksum.

_EVAL = "eval.input"
_DECIDING_MONITORS = (ValidationMonitor, EarlyStopping, StopAtStep, NanLoss)  # The other built-in ones only report.


def of_inputs(experiment: Experiment, *, calls_functions: bool = True) -> Setup:
    """Returns all but the model's part. Calling an input function may change what it gives next, so trials do not."""
    model = experiment.estimator
    assert experiment.train_input_fn is not None
    setup = Setup(0)
    if calls_functions or isinstance(experiment.train_input_fn, Dataset):
        setup = _read(experiment.train_input_fn, model, None, training=True)[0]

    checksums = {}
    scores_folds = experiment.eval_input_fn is None and experiment.eval_metrics
    functions = {"metrics": experiment.eval_metrics} if scores_folds else {}
    for name, arguments in _evaluations(experiment).items():
        input_fn = arguments["input_fn"]
        functions[f"metrics of {name}"] = arguments["metrics"]
        functions[name] = input_fn.spec.functions() if isinstance(input_fn, Dataset) else input_fn
        if calls_functions or isinstance(input_fn, Dataset):
            checksums[name] = str(_read(input_fn, model, arguments["steps"])[1])

    deciding = [each for each in experiment.train_monitors if type(each) not in BUILT_IN - set(_DECIDING_MONITORS)]
    directions.fill_in(deciding, model, Setup(0))
    monitors = MonitorSet.of(deciding, model.config).settings(deciding)
    limits: dict[str, Any] = {
        "max_steps": experiment.train_steps,
        "skip_steps": experiment.skip_steps,
        "monitors": sorted(monitors),
    }
    if _EVAL in _evaluations(experiment) or scores_folds:
        limits["eval.metrics"] = experiment.eval_metrics
    return dataclasses.replace(
        setup,
        settings={**setup.settings, **monitors, FIT: settings.describe(limits), SCORED_ROWS: checksums},
        code={**setup.code, SCORE_CODE: code.fingerprint(functions)},
    )


def with_model(inputs: Setup, model: Estimator, saved: Setup) -> Setup:
    """Completes a trial's setup. `saved` is as for `describe.with_warm_start`."""
    own = describe.with_warm_start(loading.setup_of(model, 0), model, saved)
    for index, member in enumerate(getattr(model, "members", ()) if model.validates_itself else ()):
        own = describe.with_warm_start(own, member, saved, f"members.{index}.")
    own = describe.with_settings(own, RUN_CONFIG, {SEED: model.config.tf_random_seed})
    metrics = {**inputs.code[SCORE_CODE], **code.fingerprint({"default_metrics": type(model).default_metrics})}
    return dataclasses.replace(
        own,
        settings={**own.settings, **inputs.settings},
        code={**own.code, **inputs.code, SCORE_CODE: metrics},
        contents={**own.contents, **inputs.contents},
        data=inputs.data,
    )


def of_run(run: Run) -> Setup:
    """Returns the data and the code of a trial that version 0.1 ran, as far as its folder tells."""
    own = run.setup() or Setup(0)
    records = next((Progress.of(Checkpoint(manifest, {})).validation for _, manifest in run.manifests()), {})
    checksums = {_title(name): record["checksum"] for name, record in records.items() if record["stable"]}
    return Setup(0, {SCORED_ROWS: checksums}, own.code, own.data, is_partial=True)


def edits(saved: Setup, today: Setup) -> list[Change]:
    """Returns the changes that may give another score."""
    return [
        change
        for change in saved.diff(today)
        if change.effect is not Effect.BITS
        and change.key not in ("", "save_frozen")  # A monitor that comes or goes shows in the list of them.
        and not (change.owner == SCORED_ROWS and is_same(change.old, change.new))
    ]


def has_only_datasets(experiment: Experiment) -> bool:
    """Other inputs may hide their content, so that only their arguments tell them apart."""
    inputs = [experiment.train_input_fn, *(each["input_fn"] for each in _evaluations(experiment).values())]
    return all(isinstance(each, Dataset) for each in inputs)


def _evaluations(experiment: Experiment) -> dict[str, Any]:
    """Returns the arguments of those that a trial makes. Beside a validator, eval.input is only a test set."""
    found = {_title(name): each.evaluation_arguments() for name, each in validators(experiment.train_monitors).items()}
    if experiment.eval_input_fn is not None and not validator_of(experiment):
        found[_EVAL] = {
            "input_fn": experiment.eval_input_fn,
            "steps": experiment.eval_steps,
            "metrics": experiment.eval_metrics,
        }
    return found


def validator_of(experiment: Experiment) -> ValidationMonitor | None:
    """Returns the validator whose best checkpoint the commands use: the one without a name, or else the only one."""
    if experiment.estimator.validates_itself:  # Its monitors watch its parts, and never the whole.
        return None
    found = validators(experiment.train_monitors)
    return next(iter(found.values())) if len(found) == 1 else found.get(None)


def _title(name: str | None) -> str:
    return f"ValidationMonitor({name})" if name else "ValidationMonitor"


def _read(
    input_fn: InputFn, model: Estimator, steps: int | None, *, training: bool = False
) -> tuple[Setup, str | None]:
    """Returns an input's setup, and the checksum of `steps` batches. Content that is new at each call is unknown."""
    model.graph.seed = model.config.tf_random_seed or 0
    source = for_training(input_fn, {}, repeats=True) if training else input_fn
    checksums = set()
    for _ in range(1 if isinstance(input_fn, Dataset) else 2):
        with (
            model.graph.own_generators(),
            contextlib.closing(open_cursor(source, seed=0, before_fetch=model.graph.before_fetch)) as cursor,
        ):
            setup = describe.with_input(Setup(0), cursor, input_fn)
            checksums.add(checksum_of(cursor, steps))
    if len(checksums) > 1:
        return Setup(0, code={INPUT_CODE: code.fingerprint({"input_fn": input_fn})}), None
    return dataclasses.replace(setup, data=setup.data and dataclasses.replace(setup.data, sample=None)), checksums.pop()
