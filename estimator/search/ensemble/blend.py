"""The trained members of an Ensemble, and the weighted mean of their predictions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data import count_rows
from estimator.errors import ConfigError
from estimator.estimator import Estimator, runner_of, untrained_copy
from estimator.model.graph import Graph
from estimator.model.protocol import Schema
from estimator.run.checkpoints import exports
from estimator.run.checkpoints.format import MODEL, VARIABLES, Checkpoint, CheckpointFile, Manifest
from estimator.tabular.preprocessing import Preprocessor, derived_features
from estimator.tabular.rebuilding import rebuild
from estimator.tabular.threshold import Threshold, ThresholdSchema
from estimator.training import export

Predictions = dict[str, np.ndarray]


@dataclasses.dataclass
class Trained:
    """One member on one fold, as its export would hold it. `share` is its part in that member's prediction."""

    member: int
    share: float
    content: Checkpoint
    model: Estimator

    @classmethod
    def load(cls, member: int, share: float, content: Checkpoint, patterns: Sequence[Estimator]) -> "Trained":
        section = content.manifest.sections[exports.SECTION]
        spec = content.parts[MODEL].state()["spec"]
        if spec is not None:
            model = rebuild(section["model"], spec)
        elif member < len(patterns) and type(patterns[member]).__name__ == section["model"]:
            export.warn_of_changes(section["settings"], model := untrained_copy(patterns[member]))
        else:
            raise ConfigError(f"The Ensemble was trained with a {section['model']} as member {member}. Give it one.")
        set_threshold(model, None)
        runner_of(model).load_export(content)
        return cls(member, share, content, model)

    def predict(self, features: Any) -> Predictions:
        """A canned classifier's `classes` are left as ids."""
        return runner_of(self.model).inference.forward(features)


class Blend:
    """`weights` has one for each member, and `report` is `Ensemble.cross_validation`.

    For canned members, `findings` has what all out-of-fold predictions show: `charts`, `threshold` and `importance`.
    """

    def __init__(self, runs: list[Trained], weights: np.ndarray, report: dict[str, Any]) -> None:
        self.runs = runs
        self.weights = weights
        self.report = report
        self.findings: dict[str, Any] = {}
        self._judge = runs[0].model  # The first member's loss and metrics are the blend's.
        if len({tuple(schema.classes()) for schema in self.schemas() if schema.classes()}) > 1:
            raise ConfigError(
                "The members have different classes, or another order of them. Give all the same label_keys."
            )
        derived_features.warn_as_one(
            each.features.readings for each in self.schemas() if isinstance(each, Preprocessor)
        )

    def schemas(self) -> list[Schema]:
        return [runner_of(run.model).schema for run in self.runs]

    def requires(self) -> set[str]:
        return {feature for schema in self.schemas() for feature in schema.requires()}

    def one_of_each(self) -> list[Estimator]:
        return list({run.member: run.model for run in self.runs}.values())

    def predict(self, features: Any) -> Predictions:
        used = [(run, weight) for run in self.runs if (weight := self.weights[run.member] * run.share)]
        return mix([run.predict(features) for run, _ in used], [weight for _, weight in used])

    def encode_labels(self, features: Any, labels: Any) -> Any:
        if isinstance(schema := runner_of(self._judge).schema, Preprocessor):
            return schema.encode_labels(labels, count_rows(features))
        return self._judge.graph.to_host(self._judge.transform(features, labels)[1])

    def loss(self, predictions: Predictions, labels: Any) -> np.ndarray:
        def loss(variables: Any, predictions: Any, labels: Any, context: Any) -> Any:
            return self._judge.loss(predictions, labels)

        graph = self._judge.graph
        context = Graph().context(training=False)
        return np.asarray(graph.to_host(graph.call(loss, (predictions, labels), context)))

    def default_metrics(self) -> Sequence[str] | Mapping[str, Any]:
        return self._judge.default_metrics()

    def state_dict(self) -> dict[str, Any]:
        runs = [
            {"member": run.member, "share": run.share, "step": run.content.manifest.step}
            | {"sections": run.content.manifest.sections}
            | {name: part.state() for name, part in run.content.parts.items()}
            for run in self.runs
        ]
        return {"runs": runs, "weights": self.weights, "report": self.report, "findings": self.findings}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], patterns: Sequence[Estimator]) -> "Blend":
        def load(run: Mapping[str, Any]) -> Trained:
            parts = {VARIABLES: CheckpointFile(run[VARIABLES]), MODEL: CheckpointFile.of(run[MODEL], "model")}
            content = Checkpoint(Manifest(run["step"], sections=run["sections"]), parts)
            return Trained.load(run["member"], run["share"], content, patterns)

        blend = cls(list(map(load, state["runs"])), state["weights"], state["report"])
        blend.findings = state.get("findings", {})
        return blend


def set_threshold(run: Estimator, value: float | None) -> None:
    """A run has no threshold of its own. It is only scored with the blend's."""
    if isinstance(schema := runner_of(run).schema, ThresholdSchema):
        schema.decision = Threshold(value)
        runner_of(run).inference.release()


def mix(predictions: Sequence[Predictions], weights: Sequence[float]) -> Predictions:
    """Averages the outputs that all have, and puts those that are not floats to a vote.

    If there are `probabilities`, then `classes` and `logits` follow from their mean.
    """
    shared = [name for name in predictions[0] if all(name in each for each in predictions)]
    follow = "probabilities" in shared and np.ndim(predictions[0]["probabilities"]) == 2
    mixed = {}
    for name in shared:
        values = [np.asarray(each[name]) for each in predictions]
        if follow and name in ("classes", "logits"):
            continue
        if len({value.shape for value in values}) > 1:
            raise ConfigError(f"The members' {name!r} cannot be blended: their shapes are {[v.shape for v in values]}.")
        if values[0].dtype.kind == "f":
            mixed[name] = np.average(values, axis=0, weights=weights).astype(np.result_type(*values))
        else:
            votes = [np.average([other == value for other in values], axis=0, weights=weights) for value in values]
            mixed[name] = np.take_along_axis(np.stack(values), np.argmax(votes, axis=0)[None], axis=0)[0]
    if not mixed:
        outputs = "; ".join(dict.fromkeys(", ".join(each) for each in predictions))
        raise ConfigError(f"The members have no output in common, so they cannot be blended. They predict: {outputs}.")
    if follow:
        probabilities = mixed["probabilities"]
        logs = np.log(np.maximum(probabilities, np.finfo(probabilities.dtype).tiny))
        is_log_odds = np.shape(predictions[0].get("logits", logs))[1:] != logs.shape[1:]
        if "logits" in shared:
            mixed["logits"] = (
                (logs[:, -1] - logs[:, 0]).reshape(predictions[0]["logits"].shape) if is_log_odds else logs
            )
        if "classes" in shared:
            mixed["classes"] = probabilities.argmax(axis=1)
    return {name: mixed[name] for name in shared}
