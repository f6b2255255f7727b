"""An Ensemble's `fit`: one ordinary run for each member and fold, and then the checkpoint that blends them."""

import contextlib
import dataclasses
import json
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from estimator import storage
from estimator.data import Dataset
from estimator.data.dataset import one_pass, spec_of
from estimator.errors import ConfigError, failing_to
from estimator.estimator import Estimator, runner_of, untrained_copy
from estimator.loggers import tensorboard
from estimator.metrics import resolve
from estimator.model.feed import Rewindable
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest
from estimator.run.outcome import Ending, Outcome
from estimator.run.record import RunRecord
from estimator.run_config import RunConfig, cluster_of
from estimator.search.ensemble import out_of_fold
from estimator.search.ensemble.blend import Blend, Trained, set_threshold
from estimator.search.ensemble.folds import Fold, make_folds
from estimator.tabular.preprocessing import Preprocessor
from estimator.tabular.preprocessing.targets import Classes, Scores
from estimator.tabular.threshold import Threshold
from estimator.training import changes, importance, tracking
from estimator.training.run_info import RunInfo
from estimator.training.runner import Runner
from monitors import BaseMonitor, ExportMonitor, ProgressBar, ValidationMonitor
from monitors.announcing import announce

BLEND = "blend"

_CURVES = "eval_out_of_fold"
# Between two validations, if those come once an epoch.
_FEWEST_STEPS = 20
_MOST_STEPS = 1000
_CANNED_BATCH = 4096

_log = logging.getLogger(__name__)


class EnsembleRunner(Runner):
    stops_by_itself = True

    def fit(self, monitors: Sequence[BaseMonitor], input_fn: Rewindable, **arguments: Any) -> None:
        options = dataclasses.replace(self._options, **arguments)
        model = self._model
        if options.steps is not None or options.skip_steps:
            raise ConfigError("An Ensemble has no steps of its own to add or skip. max_steps limits each of its runs.")
        if len(cluster_of(model.config).members) > 1:
            self.evaluator()
        for monitor in monitors:
            if isinstance(monitor, ExportMonitor) or (isinstance(monitor, ValidationMonitor) and monitor.name is None):
                raise ConfigError(
                    f"An Ensemble validates each run on its own fold, and is exported as a whole. Remove the "
                    f"{type(monitor).__name__}"
                    + (", or give it a name." * isinstance(monitor, ValidationMonitor) or ".")
                )
        if not isinstance(dataset := input_fn(), Dataset):
            raise ConfigError(
                f"An Ensemble divides rows into folds, so its input must be arrays, a table or a Dataset, and not a "
                f"{type(dataset).__name__} of batches."
            )
        self.inference.release()
        self._make_temporary_folder()
        with failing_to(f"use the model_dir {model.model_dir}"):
            lock = contextlib.ExitStack()
            lock.enter_context(storage.exclusive(model.model_dir))
        with lock:
            _Training(model, dataset).run(monitors, max_steps=options.max_steps, num_epochs=options.num_epochs)

    def replay(self, *args: Any, **options: Any) -> NoReturn:
        raise ConfigError("An Ensemble has no steps of its own to replay. Train the member alone, and replay that.")

    def evaluator(self, *args: Any, **options: Any) -> NoReturn:
        raise ConfigError("An Ensemble trains in one process. Leave out --workers, torchrun or TF_CONFIG.")


class _Training:
    def __init__(self, ensemble: Any, dataset: Dataset) -> None:
        self._ensemble = ensemble
        self._root = ensemble.model_dir
        self._record = RunRecord(ensemble.model_dir)
        self._members: list[Estimator] = ensemble.members
        self._classes = _labels_if_classes(self._members, dataset)
        self._decision: Threshold = runner_of(ensemble).schema.decision  # type: ignore[attr-defined]
        if self._classes is not None and len(found := set(self._classes.tolist())) > 2:
            self._decision.check(sorted(found, key=str))
        strata = None if self._classes is None else np.unique(self._classes.astype(str), return_inverse=True)[1]
        self._folds = make_folds(dataset, ensemble.folds, ensemble.split_group, ensemble.split_time, strata)
        self._division = [spec_of(fold.held_out).checksum() for fold in self._folds]
        recorded = self._record.read()
        seeds = ensemble.config.tf_random_seed, recorded.get("seed"), secrets.randbits(31)
        self._seed: int = next(seed for seed in seeds if seed is not None)
        self._modules: list[Any] = []
        if recorded.get("folds") != self._division and any(map(directory.latest_checkpoint, self._folders_in_use())):
            raise ConfigError(
                f"The data or the folds differ from those that {self._root} was trained on, so rows that are now held "
                "out may have been trained on. Use a new model_dir, or restore the data and the settings."
            )

    def run(self, monitors: Sequence[BaseMonitor], **limits: Any) -> None:
        own = [monitor for monitor in monitors if getattr(monitor, "_unlisted", False)]  # Such as KeepConfig.
        passed_on = [each for each in monitors if each not in own and not isinstance(each, ProgressBar)]
        models = [
            [self._train(member, fold, passed_on, limits) for fold in range(len(self._folds))]
            for member in range(len(self._members))
        ]
        outcomes = [model.outcome for member in models for model in member if model.outcome]
        step = sum(each.step for each in outcomes)
        steps_run = sum(each.steps_run for each in outcomes)
        outcome = Outcome(step, steps_run, f"trained {len(outcomes)} runs", Ending.STOPPED)
        with failing_to(f"write to the model_dir {self._root}"):
            self._record.discard_draft()
            key = [[_weights_key(model) for model in member] for member in models]
            key = json.loads(json.dumps(key))
            if self._record.done(BLEND, key) != step or directory.latest_checkpoint(self._root) is None:
                self._save(*self._blend(models), step)
                self._record.mark_done(BLEND, key, step)
            elif not steps_run:
                announce(_log, "Nothing to train: every run has ended. To start afresh, use another model_dir.")
            self._record.update(ended=outcome.to_record())
        self._ensemble.outcome = outcome
        for monitor in own:
            monitor.after_training(self._ensemble)

    def _train(self, member: int, fold: int, monitors: list[BaseMonitor], limits: Mapping[str, Any]) -> Estimator:
        pattern = self._members[member]
        rows = self._folds[fold]
        model = self._copy(member, fold)
        schema = runner_of(pattern).schema
        train = spec_of(rows.train)
        epoch = -(-train.length // ((train.batch_size or 1) * pattern.accumulate_steps))
        interval = schema.steps_per_validation or min(max(epoch, _FEWEST_STEPS), _MOST_STEPS)
        validator = ValidationMonitor(
            input_fn=self._held_out(rows),
            every_n_steps=interval,
            early_stopping_rounds=interval * self._ensemble.patience,
        )
        passes = None if limits["num_epochs"] == 1 else limits["num_epochs"]
        with _quietly(is_first=member == fold == 0):
            watching = [validator, _AtFirstStep(lambda: self._begin(model)), *monitors]
            model.fit(input_fn=rows.train, monitors=watching, max_steps=limits["max_steps"], num_epochs=passes)
        if validator.best_step is None:
            raise ConfigError(f"{model.model_dir} has no weights with a finite loss on its fold: {model.outcome}.")
        if model.outcome and model.outcome.steps_run:
            best = f"loss {validator.best_value:.4g} at step {validator.best_step:,}"
            announce(_log, f"{_name(self._members, member)}, fold {fold + 1} of {len(self._folds)}: {best}")
        return model

    def _copy(self, member: int, fold: int) -> Estimator:
        pattern = self._members[member]
        model = untrained_copy(pattern)
        folder = self._root / f"{member}-{type(pattern).__name__}" / f"fold-{fold}"
        has_own = pattern.config != RunConfig(model_dir=pattern.model_dir)
        config = pattern.config if has_own else self._ensemble.config.replace(loggers=())
        seed = self._seed + member if pattern.config.tf_random_seed is None else pattern.config.tf_random_seed
        runner_of(model).move_to(config.replace(model_dir=folder, tf_random_seed=seed + 1000 * fold))
        set_threshold(model, None)
        if self._classes is not None and isinstance(target := _target_of(model), Classes):
            target.also_expected = self._classes  # A rare class may be missing from a fold's training rows.
        return model

    def _held_out(self, fold: Fold) -> Dataset:
        """Only a model of the user's may need small batches."""
        is_canned = all(map(_target_of, self._members)) and not spec_of(fold.held_out).maps
        return fold.held_out.batch(_CANNED_BATCH) if is_canned else fold.held_out

    def _begin(self, model: Estimator) -> None:
        trainable = [
            each for each in model.graph.modules_in(model.graph.variables) if getattr(each, "requires_grad", 0)
        ]
        if any(each is earlier for each in trainable for earlier in self._modules):
            raise ConfigError(
                f"The `build` of {type(model).__name__} returns layers that an earlier fold has trained, so this one "
                "would be validated on rows that they have seen. Make them anew in `build`."
            )
        self._modules = trainable
        self._record.update(seed=self._seed, folds=self._division, ended=None)

    def _blend(self, models: list[list[Estimator]]) -> tuple[Blend, float | None]:
        """Returns the blend and its threshold."""
        sizes = np.array([spec_of(fold.train).length for fold in self._folds])
        with _quietly(is_first=False):
            runs = [
                [
                    Trained.load(member, share, runner_of(model).export_content("best"), self._members)
                    for model, share in zip(folds, (sizes / sizes.sum()).tolist(), strict=True)
                ]
                for member, folds in enumerate(models)
            ]
        blend = Blend([run for folds in runs for run in folds], np.ones(len(runs)), {})
        decision = self._decision
        decision.check(blend.schemas()[0].classes() or range(2))
        by_fold = [(of_fold, self._held_out(fold)) for fold, *of_fold in zip(self._folds, *runs, strict=True)]
        weight_column = self._ensemble.weight_column_name
        are_canned = all(map(_target_of, self._members))
        predicted = [
            out_of_fold.predict(blend, *each, weight_column)
            for each in by_fold
            if len(runs) > 1 or decision.metric or are_canned
        ]
        pooled = [batch for fold in predicted for batch in fold]
        if len(runs) > 1:
            blend.weights = out_of_fold.choose_weights(blend, pooled)
        threshold = out_of_fold.choose_threshold(blend, pooled, m) if (m := decision.metric) else decision.of(None)

        are_regressors = all(isinstance(_target_of(member), Scores) for member in self._members)
        extra = resolve(["rmse", "r2"] if are_regressors else None)
        scores: dict[str, list[Any]] = {_name(self._members, member): [] for member in range(len(models))}
        with _quietly(is_first=False):
            for found, folds in zip(scores.values(), models, strict=True):
                for model, fold in zip(folds, self._folds, strict=True):
                    set_threshold(model, threshold)
                    found.append(model.evaluate(input_fn=self._held_out(fold), metrics=extra, checkpoint_path="best"))
        if len(runs) > 1:
            metrics = resolve(decision.metrics(blend.default_metrics())) | extra
            scores[BLEND] = [out_of_fold.score(blend, fold, metrics, threshold) for fold in predicted]
        for (name, found), weight in zip(scores.items(), [*blend.weights.tolist(), 1.0], strict=False):
            blend.report[name] = {"weight": weight, "metrics": out_of_fold.spread(found)}
        if are_canned:
            metric = importance.metric_for(charts := out_of_fold.charts(blend, pooled, threshold))
            rises = out_of_fold.permutation_importance(blend, by_fold, weight_column, metric)
            blend.findings = {
                "charts": charts,
                "threshold": threshold,
                "importance": {"metric": metric, "rises": rises},
            }
        return blend, threshold

    def _save(self, blend: Blend, threshold: float | None, step: int) -> None:
        """Replaces the last checkpoint. Nothing is lost if a kill comes between, as the runs are all still there."""
        parts = {
            format.VARIABLES: CheckpointFile({BLEND: blend.weights}),
            format.MODEL: CheckpointFile.of(
                blend.state_dict() | self._decision.state(threshold), "state of the members"
            ),
        }
        for folder in directory.folders(self._root):
            format.delete(folder)
        requires = tuple(sorted(blend.requires() | (set() if threshold is None else {format.THRESHOLD})))
        manifest = Manifest(step, sections=RunInfo(self._seed).sections(), requires=requires)
        format.write(self._root / format.folder_name(step), Checkpoint(manifest, parts))
        tensorboard.clear(self._root / _CURVES)
        with contextlib.closing(tracking.open_logger(self._root, self._ensemble.config)) as logger:
            metrics = [*blend.report.values()][-1]["metrics"]
            logger.scalars(step, {name: each["mean"] for name, each in metrics.items()}, _CURVES)

    def _folders_in_use(self) -> Iterator[Path]:
        yield self._root
        for name in storage.names_in(self._root):
            if name.partition("-")[0].isdecimal():
                yield from (self._root / name / fold for fold in storage.names_in(self._root / name))


class _AtFirstStep(BaseMonitor):
    """Acts once the run can no longer be refused, and before anything of it is saved."""

    _unlisted = True

    def __init__(self, action: Callable[[], None], /) -> None:
        super().__init__()
        self._actions = [action]

    def step_end(self, step: int, output: Mapping[str, Any]) -> None:
        super().step_end(step, output)
        if self._actions:
            self._actions.pop()()


def _name(members: Sequence[Estimator], index: int) -> str:
    names = [type(member).__name__ for member in members]
    return names[index] if names.count(names[index]) == 1 else f"{index}-{names[index]}"


def _target_of(model: Estimator) -> Any:
    return schema.target if isinstance(schema := runner_of(model).schema, Preprocessor) else None


def _labels_if_classes(members: Sequence[Estimator], dataset: Dataset) -> np.ndarray | None:
    if not any(isinstance(_target_of(member), Classes) for member in members):
        return None
    labels = [labels for _, labels in one_pass(dataset)]
    is_one_each = (
        all(isinstance(each, np.ndarray) for each in labels) and sum(map(np.size, labels)) == spec_of(dataset).length
    )
    return np.concatenate(labels).ravel() if is_one_each else None  # Otherwise the member says what is wrong.


def _weights_key(model: Estimator) -> Any:
    manifest = format.read_manifest(directory.pinned_checkpoints(model.model_dir)["best"])
    return manifest.step, manifest.files[f"{format.VARIABLES}.safetensors"], changes.model_key(model)


@contextlib.contextmanager
def _quietly(*, is_first: bool) -> Iterator[None]:
    """Only the first run tells of the columns and classes, and none tells of its progress."""
    with contextlib.ExitStack() as undo:
        for logger in map(
            logging.getLogger, ["monitors", "estimator.training", *["estimator.tabular"] * (not is_first)]
        ):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(
                logging.ERROR
                if logger.name == "estimator.tabular"
                else max(logger.getEffectiveLevel(), logging.WARNING)
            )
        yield
