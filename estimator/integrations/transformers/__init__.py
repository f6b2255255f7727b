"""TransformersEstimator, which trains a Hugging Face or PEFT model as it is."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from estimator import schedules
from estimator.data import Batch, Dataset, InputFn, count_rows
from estimator.data.containers import is_loader
from estimator.data.loaders import LoaderInput
from estimator.distribute import Distribution
from estimator.errors import ConfigError, DataError, check_count, check_number, listed, needs_extra
from estimator.inference.weights import Weights
from estimator.integrations.epochs import EpochStep, planned_steps
from estimator.metrics.classification import IGNORED_LABEL
from estimator.model.context import Context, Objective
from estimator.model.protocol import Model
from estimator.model.step import Step
from estimator.run.setup.changes import MODEL
from estimator.run_config import RunConfig
from estimator.storage import PathArg
from estimator.training.replay.result import Replay
from estimator.training.request import FitRequest
from monitors import BaseMonitor
from monitors.validation import validators

with needs_extra("transformers"):
    import torch
    import transformers

    from estimator.backends.torch import TorchEstimator, tokens
    from estimator.integrations.transformers import batches, models
    from estimator.integrations.transformers.predictor import TransformersPredictor

__all__ = ["TransformersEstimator"]

_LEARNING_RATE = 5e-5
_EPOCHS = 3
_SCHEDULE_LENGTH = "scheduler.num_training_steps"  # Its name among a run's settings.


class TransformersEstimator(TorchEstimator):
    """Trains a Hugging Face or PEFT model with Trainer's defaults, and exports a folder that `pipeline` loads.

    `fit`, `evaluate`, `predict`, `replay` and a ValidationMonitor take a `datasets.Dataset`, a torch Dataset, a list
    of dicts or a DataLoader. With no limit, `fit` trains for three epochs. Training shuffles all but a stream and a
    DataLoader, which is used as it is. An accumulated step ends with its epoch.

    Predictions are the model's outputs, with `logistic` if examples have several labels. A causal model's metrics are
    of the next token. An export of adapters holds their base model too.

    Args:
        model: The model, or a function that makes it. A function runs under the run's seed, which so decides a new
            head's first weights too.
        tokenizer: Pads the batches, and goes into exports. It may also be a processor.
        collator: Makes a batch of a list of examples. By default it pads them with the tokenizer. It gets only the
            columns that the model takes, or all if that takes none.
        learning_rate: That of AdamW. It falls linearly to 0 at the run's last step, unless there is a `scheduler`.
        weight_decay: That of AdamW, for all but biases and normalisation layers.
        warmup_steps: For how many steps the rate first rises from 0. Below 1, it is a share of the run.
        batch_size: For a call that gives none. It is that of all workers together.
        **options: Those of TorchEstimator. `gradient_clip_norm` is 1 by default.
    """

    training_only_settings = (*TorchEstimator.training_only_settings, "collator")
    transient = ("_traits", "_reported")

    def __init__(
        self,
        model: torch.nn.Module | Callable[[], torch.nn.Module],
        model_dir: PathArg | None = None,
        config: RunConfig | None = None,
        *,
        tokenizer: Any = None,
        collator: batches.Collator | None = None,
        learning_rate: float = _LEARNING_RATE,
        weight_decay: float = 0,
        warmup_steps: float = 0,
        batch_size: int = 8,
        **options: Any,
    ) -> None:
        if isinstance(model, torch.nn.Module) or not callable(model):
            _check_model(model)
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise ConfigError(
                f"tokenizer must be an object, as from AutoTokenizer.from_pretrained, not {tokenizer!r}.",
                argument="tokenizer",
            )
        check_number("learning_rate", learning_rate)
        check_number("weight_decay", weight_decay)
        check_number("warmup_steps", warmup_steps)
        check_count("batch_size", batch_size)
        options.setdefault("gradient_clip_norm", 1.0)
        super().__init__(model_dir, config, **options)
        self.model = model
        self.tokenizer = tokenizer
        self.collator = collator
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.warmup_steps = warmup_steps
        self.batch_size = batch_size
        self._has_linear_schedule = self.scheduler is None
        self._traits: models.Traits | None = None
        self._reported: set[str] = set()
        self._refuse_idle_options()

    # The mathematics.

    def build(self, features: Any, context: Context) -> torch.nn.Module:
        module = self._module()
        models.adopt_special_tokens(module, self.tokenizer)
        return module

    def transform(self, features: Any, labels: Any) -> Batch:
        """The model finds its labels among the features. Those beside them line up with the predictions."""
        if labels is not None:
            features = {**features, "labels": labels}
        labels = features.get("labels")
        if labels is not None and self.traits.is_causal:
            labels = features.get("shift_labels", labels[..., 1:])[..., : labels.shape[-1] - 1]
        return features, labels

    def forward(self, module: Any, features: Any, context: Context) -> dict[str, Any]:
        if not self.traits.is_encoder_decoder:  # A test set's labels may be placeholders that no loss accepts.
            features = {name: value for name, value in features.items() if name != "labels"}
        return _predictions(module, self._call(module, features))

    @tokens.states_weight
    def objective(self, module: Any, features: Any, labels: Any, context: Context) -> Objective:
        is_tensor = isinstance(labels, torch.Tensor)
        has_classes = is_tensor and not labels.is_floating_point()
        if is_tensor and not has_classes:  # As a feature, they have been rounded to the model's precision.
            features = {**features, "labels": labels}
        output = self._call(module, features)
        if output.get("loss") is None:
            raise DataError(
                f"{type(models.without_peft(module)).__name__} gave no loss for a batch of {listed(list(features))}. "
                "It needs a head for its task, and the examples need a column `label` or `labels`. For a language "
                "model, DataCollatorForLanguageModeling makes them."
            )
        weight = (labels != IGNORED_LABEL).sum() if has_classes else count_rows(features, labels)
        predictions = _predictions(module, output)
        if self.traits.is_causal and "logits" in predictions:  # Prompt tuning puts positions of its own in front.
            predictions["logits"] = predictions["logits"][:, -1 - labels.shape[-1] : -1]
        return Objective(output["loss"], weight=weight, predictions=predictions)

    def make_optimizer(self, module: torch.nn.Module) -> Any:
        return models.adamw(module, self.learning_rate, self.weight_decay) if self.optimizer is None else self.optimizer

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        update = super().make_step(dataset_fn, distribution).gradient_update
        assert update is not None
        return EpochStep(dataset_fn, distribution, update, self.accumulate_steps)

    # Running the model. Each method is Estimator's, with examples put into batches first.

    def fit(self, x: Any = None, y: Any = None, input_fn: InputFn | None = None, **options: Any) -> Any:
        given = self._training_input(x, y, input_fn, options.pop("batch_size", None))
        is_unlimited = all(options.get(limit) is None for limit in ("steps", "max_steps", "num_epochs"))
        if is_unlimited and not isinstance(given["input_fn"], Dataset):  # Which has its own epochs.
            options["num_epochs"] = _EPOCHS
        return super().fit(**given, **options)

    def partial_fit(self, x: Any = None, y: Any = None, input_fn: InputFn | None = None, **options: Any) -> Any:
        return super().partial_fit(**self._training_input(x, y, input_fn, options.pop("batch_size", None)), **options)

    def replay(
        self, step: int, x: Any = None, y: Any = None, input_fn: InputFn | None = None, **options: Any
    ) -> Replay:
        setup = self.stored_run.setup(check_count("step", step))
        if self._has_linear_schedule and setup and _SCHEDULE_LENGTH in setup.settings[MODEL]:
            self._plan_schedule(int(setup.settings[MODEL][_SCHEDULE_LENGTH]))
        return super().replay(step, **self._training_input(x, y, input_fn, options.pop("batch_size", None)), **options)

    def evaluate(self, x: Any = None, y: Any = None, input_fn: InputFn | None = None, **options: Any) -> dict[str, Any]:
        return super().evaluate(**self._input(x, y, input_fn, options.pop("batch_size", None)), **options)

    def predict(self, x: Any = None, input_fn: InputFn | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        given = self._input(x, None, input_fn, options.pop("batch_size", None))
        return super().predict(given["x"], given["input_fn"], batch_size=given["batch_size"], **options)

    # For the rest of this package.

    @property
    def traits(self) -> models.Traits:
        """Batches come before `build`, so a function is called once just for these."""
        if self._traits is None:
            with self.graph.own_generators():
                self._traits = models.Traits.of(self._module())
        return self._traits

    def run_fit(self, request: FitRequest) -> None:
        if self._has_linear_schedule:
            self._plan_schedule(planned_steps(request, self.accumulate_steps))
            request = dataclasses.replace(request, has_planned_length=True)
        with self._validating_in_batches(request.monitors):
            super().run_fit(request)

    def make_predictor(self, held: Weights) -> TransformersPredictor:
        return TransformersPredictor(cast(Model, self), held, tokenizer=self.tokenizer)

    def _module(self) -> torch.nn.Module:
        if isinstance(self.model, torch.nn.Module):
            return self.model
        with models.reporting_once(self._reported):
            return _check_model(self.model())

    def _call(self, module: Any, features: Mapping[str, Any]) -> Any:
        if "use_cache" in self.traits.inputs:  # It is of use only in generating.
            features = {"use_cache": False, **features}
        return module(**features)

    def _plan_schedule(self, steps: int | None) -> None:
        """As `scheduler`, the run's length is one of the settings that a rerun must keep."""
        if steps is None:
            raise ConfigError(
                "The learning rate falls to 0 at the run's last step, and this call does not say which that is. Give "
                "max_steps, or give as x a dataset or DataLoader that has a length. For `steps` or partial_fit, give "
                "the Estimator a scheduler, such as transformers.get_constant_schedule."
            )
        warmup = math.ceil(steps * self.warmup_steps) if self.warmup_steps < 1 else int(self.warmup_steps)
        self.scheduler = functools.partial(
            transformers.get_linear_schedule_with_warmup, num_warmup_steps=warmup, num_training_steps=steps
        )

    def _training_input(self, x: Any, y: Any, input_fn: Any, batch_size: int | None) -> dict[str, Any]:
        """An `input_fn` that gives examples, as a YAML file's may, is called once, and they stand in for `x`."""
        is_function = callable(input_fn) and not isinstance(input_fn, Dataset | LoaderInput)
        if is_function and x is None and batches.is_unbatched(examples := input_fn()):
            return self._input(examples, y, None, batch_size, training=True)
        return self._input(x, y, input_fn, batch_size, training=True)

    def _input(
        self, x: Any, y: Any, input_fn: Any, batch_size: int | None, *, training: bool = False
    ) -> dict[str, Any]:
        """Returns these arguments as Estimator takes them."""
        collate = batches.Collate(self.traits.inputs, self.tokenizer, self.collator)
        for collator in (self.collator, getattr(x, "collate_fn", None), getattr(input_fn, "collate_fn", None)):
            batches.refuse_own_seed(collator)
        size = self.batch_size if batch_size is None else batch_size
        if batches.is_examples(x):
            if y is not None:
                raise ConfigError("Examples hold their own labels, in a column `label` or `labels`. Remove y.")
            x = batches.loader(x, collate, size, shuffle=training)
            batch_size = None
        elif x is not None and not is_loader(x):
            batch_size = size
        elif not training and callable(input_fn) and not isinstance(input_fn, Dataset | LoaderInput):
            input_fn = functools.partial(batches.in_batches, input_fn, collate, size)
        return {"x": x, "y": y, "input_fn": input_fn, "batch_size": batch_size}

    @contextlib.contextmanager
    def _validating_in_batches(self, monitors: Sequence[BaseMonitor]) -> Iterator[None]:
        """A run reads its validators' data by itself too, to recognise it."""
        with contextlib.ExitStack() as stack:
            for validator in validators(monitors).values():
                given = {name: getattr(validator, name) for name in ("x", "y", "input_fn", "batch_size")}
                stack.callback(vars(validator).update, given)
                vars(validator).update(self._input(**given))
            yield

    def _refuse_idle_options(self) -> None:
        if self.optimizer is not None and (self.learning_rate != _LEARNING_RATE or self.weight_decay):
            raise ConfigError("learning_rate and weight_decay are the default optimizer's. Set them in your optimizer.")
        if self.learning_rate != _LEARNING_RATE and type(self.scheduler) in vars(schedules).values():
            raise ConfigError(f"The scheduler {self.scheduler} sets the rate by itself. Remove learning_rate.")
        if self.warmup_steps and not self._has_linear_schedule:
            raise ConfigError("warmup_steps is part of the default schedule. Put the warm-up into your scheduler.")
        if self.scheduler_interval == "epoch" and self._has_linear_schedule:
            raise ConfigError("The default schedule moves with every step. Remove scheduler_interval.")
        if self.weight_column_name:
            raise ConfigError("The model computes its own loss, which weighs no examples. Remove weight_column_name.")


def _check_model(model: Any) -> Any:
    if not isinstance(models.without_peft(model), transformers.PreTrainedModel):
        raise ConfigError(
            f"model must be a Hugging Face or PEFT model, or a function that returns one, not a {type(model).__name__}"
            ". Load one with a class for its task, such as AutoModelForCausalLM.from_pretrained(name).",
            argument="model",
        )
    return model


def _predictions(module: Any, output: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the outputs that have a row for each example. Metrics of several labels read `logistic`."""
    found = {name: value for name, value in output.items() if isinstance(value, torch.Tensor) and value.ndim}
    if "logits" in found and models.is_multi_label(module):
        found["logistic"] = found["logits"].float().sigmoid()
    return found
