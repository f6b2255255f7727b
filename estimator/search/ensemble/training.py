"""An Ensemble's `fit`: one child run for each member and fold, and then the checkpoint that blends them."""

import collections
import contextlib
import functools
import logging
import secrets
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from estimator.data import Dataset, InputFn, open_cursor
from estimator.data.checksum import is_same
from estimator.data.dataset import for_training, one_pass, split_as_recorded
from estimator.errors import ConfigError, DataError
from estimator.estimator import Estimator
from estimator.inference import export
from estimator.metrics import resolve
from estimator.model import loading
from estimator.model.protocol import inherits
from estimator.run import Change, Ending, Outcome, Run, Setup
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.setup.changes import DATA, MODEL, SEED, Effect
from estimator.run_config import RunConfig
from estimator.search.ensemble import kept, out_of_fold
from estimator.search.ensemble.blend import Blend, Trained, mix
from estimator.search.ensemble.folds import BORROWS_STEPS, Fold, make_folds, used_rows
from estimator.storage import scratch
from estimator.tabular import importance
from estimator.tabular.model import CannedModel
from estimator.tabular.preprocessing.defaults import Defaults
from estimator.tabular.preprocessing.positive_class import positive_last
from estimator.tabular.preprocessing.targets import check_class_lengths
from estimator.tabular.threshold import Threshold
from estimator.training import describe, notices
from estimator.training.decide import refusal
from estimator.training.request import FitRequest
from monitors import BaseMonitor, ValidationMonitor
from monitors.announcing import announce, saying_each_once
from monitors.export import exporters
from monitors.validation import validators

BLEND = "blend"
_CURVES = "eval_out_of_fold"
_FEWEST_STEPS = 20  # Between two validations, if those come once an epoch.
_MOST_STEPS = 1000
_FEW_ROWS = 2500  # Below this, a canned model's validation and save cost more than the steps between two.
_ECONOMIZES = "folds.economize"  # One of `Setup.defaults`.
_CANNED_BATCH = 4096

_log = logging.getLogger(__name__)


def dataset_of(request: FitRequest) -> Dataset:
    """Refuses a request that no Ensemble can carry out."""
    whole = "An Ensemble validates each run on its own fold, and is exported as a whole."
    if exporters(request.monitors):
        raise ConfigError(f"{whole} Remove the ExportMonitor.")
    if None in validators(request.monitors):
        raise ConfigError(f"{whole} Remove the ValidationMonitor, or give it a name.")
    if not isinstance(dataset := request.input_fn(), Dataset):
        raise ConfigError(
            "An Ensemble divides rows into folds, so its input must be arrays, a table or a Dataset, and not a "
            f"{type(dataset).__name__} of batches."
        )
    return dataset


def fit(ensemble: Any, dataset: Dataset, request: FitRequest, notes: Mapping[str, Any]) -> None:
    """`notes` go into the run's record once it has begun."""
    with contextlib.ExitStack() as held:
        with ensemble.stored_run.reporting_faults():
            held.enter_context(ensemble.stored_run.locked())
            if ensemble.stored_run.unfinished_move():
                ensemble.stored_run.move_to_previous()
        held.enter_context(saying_each_once("estimator.tabular", "estimator.training"))
        training = _Training(ensemble, dataset, request, notes)
        with ensemble.stored_run.reporting_faults():
            training.settle_changes()
        training.run()


class _Training:
    def __init__(self, ensemble: Any, dataset: Dataset, request: FitRequest, notes: Mapping[str, Any]) -> None:
        self._ensemble = ensemble
        self._notes = notes
        self._request = request
        self._run: Run = ensemble.stored_run
        self._members: list[Estimator] = ensemble.members
        self._are_canned = all(isinstance(member, CannedModel) for member in self._members)
        self._decision: Threshold = ensemble.threshold_keeper
        self._input = dataset
        self._announced: set[int] = set()
        self._models: list[dict[int, Estimator]] = []  # Each member's runs, by fold.
        self._dropped: set[int] = set()
        self._loaded: dict[tuple[int, int], Trained] = {}
        record = self._run.record()
        seeds = ensemble.config.tf_random_seed, record.seed, secrets.randbits(31)
        self._seed: int = next(seed for seed in seeds if seed is not None)

    def _divide(self, defaults: Mapping[str, Any]) -> None:
        ensemble = self._ensemble
        self._dataset = dataset = cast(Dataset, split_as_recorded(self._input, defaults)())
        self._labels = _labels_if_classes(self._members, dataset)
        strata = None
        if self._labels is not None:
            check_class_lengths(self._labels.flat)
            strata = np.unique(self._labels.astype(str), return_inverse=True)[1]
            if strata.max() > 1:
                self._decision.check(sorted(set(self._labels.tolist()), key=str))
        self._folds = make_folds(dataset, ensemble.folds, ensemble.split_group, ensemble.split_time, strata, defaults)
        if ensemble.weight_column_name:
            _require_weight(self._folds, ensemble.weight_column_name)
        self._scored = [fold for fold in self._folds if fold.is_scored]  # They come first.
        self._division = [fold.held_out.spec.checksum() for fold in self._scored]

    def settle_changes(self) -> None:
        """Refuses or restarts as a whole, before any of the runs is touched."""
        run = self._run
        on_change = self._ensemble.config.on_change
        saved = run.setup() if any(each.latest() for each in run.with_children()) else None
        self._divide(saved.defaults if saved else self._ensemble.defaults_of_parent)
        self._setup = self._describe(saved or Setup(self._seed))
        if saved is None:
            return
        edits: list[Any] = [change for change in saved.diff(self._setup) if _is_edit(change)]
        too_late = [change for change in edits if change.owner == DATA or _is_removal(change)]
        folds = run.record().notes.get("folds", [])
        is_divided_alike = len(folds) == len(self._division) and all(map(is_same, folds, self._division))
        if not is_divided_alike:
            too_late = edits = [*edits, "The folds hold other rows, so those now held out may have been trained on"]
        if edits and on_change == "restart":
            self._divide(self._ensemble.defaults_of_parent)
            self._try_members()
            notices.restarted(edits, run.move_to_previous())
            self._setup = self._describe(Setup(self._seed))
        elif edits and on_change == "refuse":
            raise refusal(run.path, edits, can_continue=not too_late)
        elif too_late:
            raise refusal(run.path, too_late, can_continue=False)
        else:
            self._setup = self._setup.after(saved, [(run.saved_step(), change) for change in edits])
            for change in edits:
                _log.warning("%s. That takes effect only in the runs that have steps left.", change)

    def _describe(self, saved: Setup) -> Setup:
        setup = loading.setup_of(self._ensemble, self._seed)
        for index, member in enumerate(self._members):
            setup = describe.with_warm_start(setup, member, saved, f"members.{index}.")
            setup = describe.with_settings(setup, MODEL, {f"members.{index}.{SEED}": member.config.tf_random_seed})
        with contextlib.closing(open_cursor(self._for_training(self._dataset, saved), seed=0)) as cursor:
            return describe.with_input(setup, cursor, self._dataset, self._request.monitors)

    def _for_training(self, dataset: Dataset, setup: Setup) -> InputFn:
        """Every run stops early, so it needs no other limit."""
        return for_training(dataset, setup.defaults, repeats=not self._request.num_epochs)

    def _try_members(self) -> None:
        """Takes a step with each in a scratch folder, so that one that is refused costs the old run nothing."""
        with scratch.folder("restart") as folder:
            for member in range(len(self._members)):
                request = FitRequest(self._folds[0].train, max_steps=1, is_quiet=True)
                self._copy(member, 0, Run(folder)).run_fit(request)

    def run(self) -> None:
        run = self._run
        for member in range(len(self._members)):
            self._train_member(member)
        models = [runs[fold] for runs in self._models for fold in sorted(runs)]
        outcomes = [model.outcome for model in models if model.outcome]
        step = sum(each.step for each in outcomes)
        steps_run = sum(each.steps_run for each in outcomes)
        outcome = Outcome(step, steps_run, f"trained {len(outcomes)} runs", Ending.STOPPED)

        with run.reporting_faults():
            run.discard_drafts()
            blended = [_best_weights(model.stored_run) for model in models]
            if not self._is_blended(blended, step):
                self._begin()
                self._save(*self._blend(), step)
                run.keep_note(BLEND, blended)
            elif not steps_run:
                announce(_log, "Nothing to train: every run has ended. To start afresh, use another model_dir.")
            run.update(ended=outcome.to_json())
            if self._ensemble.resolved_yaml and (steps_run or not run.config_file.exists()):
                run.keep_config(self._ensemble.resolved_yaml)
        self._ensemble.outcome = outcome

    # The runs.

    @property
    def _economizes(self) -> bool:
        return bool(self._setup.defaults.get(_ECONOMIZES, True))

    def _train_member(self, member: int) -> None:
        """A fold of one class cannot tell when to stop, so its run takes the median of the others' best steps."""
        blind = [number for number, fold in enumerate(self._folds) if fold.has_one_class]
        if len(blind) == len(self._folds) or not self._setup.defaults.get(BORROWS_STEPS, True):
            blind = []
        models: dict[int, Estimator] = {}
        self._models.append(models)
        telling = [number for number, fold in enumerate(self._scored) if not fold.has_one_class]
        if member and telling and self._economizes:
            trial = telling[-1 if self._ensemble.split_time else 0]  # Early periods have few rows to learn from.
            models[trial] = self._train(member, trial)
            if self._is_losing(member, trial):
                self._dropped.add(member)
                return
        others = [fold for fold in range(len(self._folds)) if fold not in (*blind, *models)]
        models |= {fold: self._train(member, fold) for fold in others}
        steps = statistics.median_high(_best_weights(model.stored_run)[0] for model in models.values())
        models |= {fold: self._train(member, fold, steps) for fold in blind}

    def _is_losing(self, member: int, fold: int) -> bool:
        """Judges it beside the members before it, by their best weights alone, so that a rerun judges alike."""
        runs = [self._trained(each, fold) for each in range(member + 1) if each not in self._dropped]
        blend = Blend(runs, np.ones(len(runs)), {})
        rows = self._held_out(self._folds[fold])
        batches = list(out_of_fold.predict(blend, runs, rows, self._ensemble.weight_column_name))
        is_losing = out_of_fold.is_last_losing(blend, batches)
        outcome = self._models[member][fold].outcome
        if is_losing and outcome and outcome.steps_run:
            announce(_log, f"{_name(self._members, member)} is clearly losing, so it trains on no other fold.")
        return is_losing

    def _trained(self, member: int, fold: int) -> Trained:
        if (member, fold) not in self._loaded:
            sizes = [each.train.spec.length if each.predicts else 0 for each in self._folds]
            content = export.content_of(self._models[member][fold].load_predictor("best"))
            self._loaded[member, fold] = Trained.load(member, sizes[fold] / sum(sizes), content, self._members)
        return self._loaded[member, fold]

    def _train(self, member: int, fold: int, steps: int | None = None) -> Estimator:
        model = self._copy(member, fold, self._run)
        if isinstance(model, CannedModel) and member not in self._announced and not model.stored_run.latest():
            self._announced.add(member)
            cast(CannedModel, self._copy(member, fold, self._run)).announce_columns(self._dataset)
        rows = self._folds[fold]
        train = rows.train.spec
        epoch = -(-train.length // ((train.batch_size or 1) * model.accumulate_steps))
        interval = model.steps_per_validation or min(max(epoch, _FEWEST_STEPS), _MOST_STEPS)
        if self._economizes and isinstance(model, CannedModel) and train.length < _FEW_ROWS:
            interval = max(interval, 2 * (model.steps_per_validation or _FEWEST_STEPS))
        validator = (_KeepsLatest if steps else ValidationMonitor)(
            input_fn=self._held_out(rows),
            every_n_steps=interval,
            early_stopping_rounds=interval * self._ensemble.patience,
        )
        passed_on = [each for each in self._request.monitors if not each.is_passive]
        if fold and self._economizes and not (passed_on or model.config.loggers):
            model.stored_run.has_curves = False  # The first fold's show how a member learns.
        monitors = [validator, _AtFirstStep(self._begin), *passed_on]
        passes = None if self._request.passes == 1 else self._request.passes
        input_fn = self._for_training(rows.train, self._setup)
        max_steps = steps or self._request.max_steps
        model.run_fit(FitRequest(input_fn, monitors, max_steps=max_steps, num_epochs=passes, is_quiet=True))

        if validator.best_step is None:
            raise ConfigError(f"{model.model_dir} has no weights with a finite loss on its fold: {model.outcome}.")
        if model.outcome and model.outcome.steps_run:
            best = f"loss {validator.best_value:.4g} at step {validator.best_step:,}"
            title = f"fold {fold + 1} of {len(self._scored)}" if rows.is_scored else "on all periods"
            announce(_log, f"{_name(self._members, member)}, {title}: {best}")
        return model

    def _copy(self, member: int, fold: int, parent: Run) -> Estimator:
        pattern = self._members[member]
        folder = parent.child(f"{member}-{type(pattern).__name__}", f"fold-{fold}").path
        has_own = pattern.config != RunConfig(model_dir=pattern.model_dir)
        config = pattern.config if has_own else self._ensemble.config.replace(loggers=())
        if (left := self._ensemble.config.seconds_left) is not None:
            config = config.replace(time_limit_secs=max(left, 1e-9))
        seed = self._seed + member if pattern.config.tf_random_seed is None else pattern.config.tf_random_seed
        model = pattern.untrained_copy(
            config.replace(
                model_dir=folder, tf_random_seed=seed + 1000 * fold, on_change=self._ensemble.config.on_change
            )
        )
        model.graph.needs_untrained = True
        model.defaults_of_parent = self._setup.defaults
        if isinstance(model, CannedModel):
            model.join_ensemble(self._labels, self._label_keys())
        return model

    def _label_keys(self) -> list[Any] | None:
        """Those of any member hold for all."""
        declared = (member.declared_label_keys() for member in self._members if isinstance(member, CannedModel))
        keys = next(filter(None, declared), None)
        if not (keys or self._are_canned or self._labels is None) and Defaults.of(self._setup.defaults).choose_positive:
            _require_sorted_ids(self._labels)
        return keys

    def _held_out(self, fold: Fold) -> Dataset:
        """Only a model of the user's may need small batches."""
        takes_any_batch = self._are_canned and not fold.held_out.spec.maps
        return fold.held_out.batch(_CANNED_BATCH) if takes_any_batch else fold.held_out

    def _begin(self) -> None:
        self._setup = self._setup.without_outputs()
        notes = self._run.record().notes | {"folds": self._division, **self._notes}
        self._run.update(seed=self._setup.seed, setup=self._setup.to_json(), ended=None, results={}, notes=notes)

    # The blend.

    def _is_blended(self, weights: list[Any], step: int) -> bool:
        is_current = self._run.record().notes.get(BLEND) == weights and self._run.saved_step() == step
        checkpoint = self._run.read("latest", (format.MODEL,)) if is_current and self._run.latest() else None
        return checkpoint is not None and self._decision.is_settled_in(checkpoint)

    def _blend(self) -> tuple[Blend, float | None, list[Any]]:
        """Returns the blend, its threshold, and each fold's predictions. Dropped members get their weight of 0 last."""
        members = [member for member in range(len(self._members)) if member not in self._dropped]
        runs = [[self._trained(member, fold) for fold in range(len(self._folds))] for member in members]
        blend = Blend([run for folds in runs for run in folds if run.share], np.ones(len(runs)), {})
        decision = self._decision
        decision.check(blend.metadata().classes or range(2))
        by_fold = [(of_fold, self._held_out(fold)) for fold, *of_fold in zip(self._scored, *runs, strict=False)]
        predicted = []
        if (
            len(self._members) > 1
            or decision.metric
            or self._are_canned
            or any(fold.has_one_class for fold in self._scored)
        ):
            predicted = [list(out_of_fold.predict(blend, *each, self._ensemble.weight_column_name)) for each in by_fold]
        pooled = [batch for fold in predicted for batch in fold]
        if len(runs) > 1:
            blend.weights = out_of_fold.choose_weights(blend, pooled)
        threshold = (
            out_of_fold.choose_threshold(blend, pooled, decision.metric) if decision.metric else decision.of(None)
        )

        blend.report = self._report(blend, members, predicted, threshold)
        if self._are_canned:
            charts = out_of_fold.charts(blend, pooled, threshold)
            blend.findings = {
                "charts": charts,
                "threshold": threshold,
                "importance": _importance(blend, by_fold, charts),
            }
        folds = []
        if not inherits(self._members[0], Estimator, "forward"):  # Otherwise it has only an `objective`.
            unread = (out_of_fold.predict(blend, *each, self._ensemble.weight_column_name) for each in by_fold)
            pairs = zip(predicted or unread, self._scored, strict=True)
            folds = [kept.of_fold(blend, each, fold.positions) for each, fold in pairs]
        blend.weights = np.bincount(members, blend.weights, len(self._members))
        return blend, threshold, folds

    def _report(
        self, blend: Blend, members: list[int], predicted: list[Any], threshold: float | None
    ) -> dict[str, Any]:
        """Returns `Ensemble.cross_validation`. The blend's weights are those of `members`."""
        are_regressors = all(member.task_of_class == "regression" for member in self._members)
        extra = resolve(["rmse", "r2"] if are_regressors else None)
        report = {}
        for member, models in enumerate(self._models):
            found = []
            for number in sorted(models)[: len(self._scored)]:
                model = models[number]
                if isinstance(model, CannedModel) and threshold is not None:  # It is scored with the blend's.
                    model.threshold_keeper = Threshold(threshold)
                    model.loaded_predictor = None
                rows = self._held_out(self._folds[number])
                found.append(model.evaluate(input_fn=rows, metrics=extra, checkpoint_path="best"))
            alone = np.equal(members, member).astype(float)
            batches = predicted if member in members else []
            scores = out_of_fold.summarize(found, alone, batches, model.default_metrics(), threshold)
            report[_name(self._members, member)] = {"weight": float(blend.weights @ alone), "metrics": scores}
        if len(report) > 1:
            metrics = resolve(self._decision.metrics(blend.default_metrics())) | extra
            found = [out_of_fold.score(blend, fold, metrics, threshold) for fold in predicted]
            scores = out_of_fold.summarize(found, blend.weights, predicted, metrics, threshold)
            report[BLEND] = {"weight": 1.0, "metrics": scores}
        return report

    def _save(self, blend: Blend, threshold: float | None, folds: list[Any], step: int) -> None:
        """Replaces the last checkpoint. Nothing is lost if a kill comes between, as the runs are all still there."""
        run = self._run
        state = blend.state_dict() | self._decision.state(threshold)
        parts = {
            format.VARIABLES: CheckpointFile({BLEND: blend.weights}),
            format.MODEL: CheckpointFile.of(state, "state of the members"),
            format.OUT_OF_FOLD: CheckpointFile.of(
                {"rows": len(used_rows(self._dataset)), "folds": folds}, "predictions"
            ),
        }
        for folder in directory.folders(run.path):
            format.delete(folder)
        manifest = Manifest(step, sections={"setup": self._setup.to_json()})
        format.write(run.checkpoint_folder(step), Checkpoint(manifest, parts))
        run.clear_curves(_CURVES)
        with contextlib.closing(run.open_logger(self._ensemble.config.loggers)) as logger:
            *_, last = blend.report.values()
            logger.scalars(step, {name: each["mean"] for name, each in last["metrics"].items()}, _CURVES)


class _KeepsLatest(ValidationMonitor):
    def is_best(self, metrics: Mapping[str, Any]) -> bool:
        return bool(np.isfinite(metrics["loss"]))


class _AtFirstStep(BaseMonitor):
    """Acts once the run can no longer be refused, and before anything of it is saved."""

    is_passive = True

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._actions = [action]

    def step_end(self, step: int, output: Mapping[str, Any]) -> None:
        super().step_end(step, output)
        if self._actions:
            self._actions.pop()()


def _is_edit(change: Change) -> bool:
    """More patience only raises a limit."""
    is_more_patient = change.key == "patience" and int(change.new) > int(change.old)
    return change.effect is Effect.WEIGHTS and not is_more_patient


def _is_removal(change: Change) -> bool:
    """Runs are filed by their member's place in the list, so only adding to its end can take effect."""
    return change.key == "members" and not change.new.startswith(change.old.removesuffix("]"))


def _name(members: Sequence[Estimator], index: int) -> str:
    names = [type(member).__name__ for member in members]
    return names[index] if names.count(names[index]) == 1 else f"{index}-{names[index]}"


def _labels_if_classes(members: Sequence[Estimator], dataset: Dataset) -> np.ndarray | None:
    if not any(member.task_of_class == "classification" for member in members):
        return None
    labels = [labels for _, labels in one_pass(dataset)]
    are_arrays = all(isinstance(each, np.ndarray) for each in labels)
    is_one_each = are_arrays and sum(map(np.size, labels)) == dataset.spec.length
    return np.concatenate(labels).ravel() if is_one_each else None  # Otherwise the member says what is wrong.


def _require_weight(folds: Sequence[Fold], name: str) -> None:
    for number, fold in enumerate(folds, 1):
        for role, rows in ("is scored", fold.held_out), ("trains", fold.train):
            if not any(np.any(features.get(name, 1)) for features, _ in one_pass(rows)):
                raise DataError(
                    f"All the rows on which fold {number} {role} have the weight 0. "
                    "Remove the rows that have no weight, or lower `folds`."
                )


def _require_sorted_ids(labels: np.ndarray) -> None:
    counts = collections.Counter(each for each in labels.tolist() if isinstance(each, str))
    if (keys := positive_last(counts)) != sorted(keys):
        raise ConfigError(
            f"The canned members would take {keys[1]!r} for class 1, the positive one, and a model of your own may "
            f"not. Give them label_keys, in the order of your model's class ids, such as {keys}."
        )


def _best_weights(run: Run) -> list[int]:
    manifest = format.read_manifest(run.pins()["best"])
    return [manifest.step, manifest.files[f"{format.VARIABLES}.safetensors"]["crc32c"]]


def _importance(blend: Blend, by_fold: list[Any], charts: Mapping[str, Any]) -> dict[str, Any]:
    """Each fold's runs meet their own held-out rows."""

    def forward(runs: Sequence[Trained], features: Any) -> Any:
        return mix([run.predict(features) for run in runs], blend.weights.tolist())

    parts = [importance.HeldOut(functools.partial(forward, runs), rows, rows.spec.length) for runs, rows in by_fold]
    return importance.permutation_importance(blend.runs[0].predictor, parts, list(blend.metadata().input_types), charts)
