"""The trained members of an Ensemble, and the weighted mean of their predictions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.data import count_rows
from estimator.errors import ConfigError
from estimator.estimator import Estimator
from estimator.inference import export
from estimator.inference.predictor import Metadata, Predictor
from estimator.inference.weights import check_setup
from estimator.model.graph import Graph
from estimator.run.checkpoints import exports
from estimator.run.checkpoints.format import ATTRIBUTES, MODEL, VARIABLES, Checkpoint, CheckpointFile, Manifest
from estimator.tabular.model import CannedModel
from estimator.tabular.predictor import TablePredictor
from estimator.tabular.preprocessing import derived_features
from estimator.tabular.preprocessing.drift import Drift
from estimator.tabular.rebuilding import rebuild

Predictions = dict[str, np.ndarray]


@dataclasses.dataclass
class Trained:
    """One member on one fold, as its export would hold it. `share` is its part in that member's prediction."""

    member: int
    share: float
    content: Checkpoint
    model: Estimator
    predictor: Predictor

    @classmethod
    def load(cls, member: int, share: float, content: Checkpoint, patterns: Sequence[Estimator]) -> "Trained":
        name = content.manifest.sections[exports.SECTION]["model"]
        if (arguments := export.arguments_in(content)) is not None:
            model = rebuild(name, arguments)
        elif member < len(patterns) and type(patterns[member]).__name__ == name:
            check_setup(patterns[member], content)
            model = patterns[member].untrained_copy()
        else:
            raise ConfigError(f"The Ensemble was trained with a {name} as member {member}. Give it one.")
        if isinstance(model, CannedModel):
            model.join_ensemble()
        return cls(member, share, content, model, model.load_exported(content))

    def predict(self, features: Any) -> Predictions:
        """A canned classifier's `classes` are left as ids."""
        return dict(self.predictor.forward(features))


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
        known = [run.predictor.metadata for run in runs]
        if len({(*each.classes, *each.classes_by_id) for each in known} - {()}) > 1:
            raise ConfigError(
                "The members have different classes, or another order of them. Give all the same label_keys."
            )
        derived_features.warn_as_one(
            run.model.feature_derivations for run in runs if isinstance(run.model, CannedModel)
        )
        self.drift = Drift.merged([run.predictor.drift for run in runs if isinstance(run.predictor, TablePredictor)])

    def metadata(self, threshold: float | None = None) -> Metadata:
        """The blend reads every member's columns."""
        members = [run.predictor.metadata for run in self.runs]
        columns = {key: column.trained for key, column in self.drift.columns.items()}
        return dataclasses.replace(
            members[0],
            input_types={name: kind for each in members for name, kind in each.input_types.items()},
            input_widths={name: width for each in members for name, width in each.input_widths.items()},
            threshold=threshold,
            training_data={"rows": self.drift.training_rows, "columns": columns} if columns else {},
        )

    def one_of_each(self) -> list[Estimator]:
        return list({run.member: run.model for run in self.runs}.values())

    def predict(self, features: Any) -> Predictions:
        used = [(run, weight) for run in self.runs if (weight := self.weights[run.member] * run.share)]
        return mix([run.predict(features) for run, _ in used], [weight for _, weight in used])

    def encode_labels(self, features: Any, labels: Any) -> Any:
        if isinstance(self._judge, CannedModel):
            return self._judge.labels_as_targets(labels, count_rows(features))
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
            parts = {VARIABLES: CheckpointFile(run[VARIABLES])}
            parts |= {name: CheckpointFile.of(run[name], name) for name in (MODEL, ATTRIBUTES) if name in run}
            content = Checkpoint(Manifest(run["step"], sections=run["sections"]), parts)
            return Trained.load(run["member"], run["share"], content, patterns)

        blend = cls(list(map(load, state["runs"])), state["weights"], state["report"])
        blend.findings = state.get("findings", {})
        return blend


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
