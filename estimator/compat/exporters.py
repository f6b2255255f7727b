"""The exporters of `train_and_evaluate`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from estimator import storage
from estimator.backends.tensorflow import tf
from estimator.compat.export import Recipe
from estimator.errors import ConfigError, check_optional_counts
from estimator.run.checkpoints import directory, exports, saved_models

# ruff: noqa: SLF001  An Estimator's public names must stay TensorFlow's.


class Exporter:
    """Is offered each evaluation's checkpoint. A subclass has a `name` and writes `export`."""

    def export(
        self, estimator: Any, export_path: str, checkpoint_path: Any, eval_result: Any, is_the_final_export: bool
    ) -> bytes | None:
        raise NotImplementedError


class LatestExporter(Exporter):
    """Exports after every evaluation."""

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Any,
        assets_extra: Any = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        check_optional_counts(1, exports_to_keep=exports_to_keep)
        if not callable(serving_input_receiver_fn):
            raise ConfigError(f"serving_input_receiver_fn must be a function, not {serving_input_receiver_fn!r}.")
        self.name = name
        self._recipe = Recipe(serving_input_receiver_fn, assets_extra, as_text)
        self._keep = exports_to_keep

    def export(
        self, estimator: Any, export_path: str, checkpoint_path: Any, eval_result: Any, is_the_final_export: bool
    ) -> bytes | None:
        note = self._note(estimator, export_path, eval_result, is_the_final_export)
        path = None if note is None else self._recipe.export(estimator._engine, export_path, checkpoint_path, **note)
        saved_models.rotate(storage.resolve(export_path), self._keep)  # Also if a kill came before the last one.
        return path

    def _note(self, estimator: Any, export_path: str, results: Any, is_final: bool) -> dict[str, Any] | None:
        """Returns what to keep with the export, or None if there is to be none."""
        return {}


class FinalExporter(LatestExporter):
    """Exports once training has ended."""

    def __init__(
        self, name: str, serving_input_receiver_fn: Any, assets_extra: Any = None, as_text: bool = False
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, None)

    def _note(self, estimator: Any, export_path: str, results: Any, is_final: bool) -> dict[str, Any] | None:
        return {} if is_final else None


def _has_lower_loss(best_eval_result: Mapping[str, Any], current_eval_result: Mapping[str, Any]) -> bool:
    return current_eval_result["loss"] < best_eval_result["loss"] or math.isnan(best_eval_result["loss"])


class BestExporter(LatestExporter):
    """Exports if an evaluation beats that of the newest export, which holds it, so that no kill can part the two.

    Only for exports that TensorFlow made is the best looked up in the files of `event_file_pattern`.
    """

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: Any = None,
        event_file_pattern: str | None = "eval/*.tfevents.*",
        compare_fn: Callable[..., bool] = _has_lower_loss,
        assets_extra: Any = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, exports_to_keep)
        self._event_file_pattern = event_file_pattern
        self._is_better = compare_fn

    def _note(self, estimator: Any, export_path: str, results: Any, is_final: bool) -> dict[str, Any] | None:
        numbers = {key: np.asarray(each).tolist() for key, each in results.items() if not isinstance(each, bytes)}
        restarts = len(estimator._engine.stored_run.previous_runs())  # Another run's best is no rival.
        for rival in self._rivals(estimator, storage.resolve(export_path), restarts, numbers.get("global_step")):
            if not self._is_better(best_eval_result=rival, current_eval_result=results):
                return None
        return {"evaluation": numbers, "restarts": restarts}

    def _rivals(self, estimator: Any, folder: Any, restarts: int, step: int | None) -> Iterator[Mapping[str, Any]]:
        note = saved_models.newest_note(folder)
        if not saved_models.folders(folder) and directory.exports(folder):  # One in our own format.
            note = exports.read(folder).manifest.sections[exports.SECTION]
        if note.get("restarts", 0) != restarts:
            return
        if note.get("evaluation"):
            yield {key: np.asarray(each)[()] for key, each in note["evaluation"].items()}
        elif saved_models.folders(folder) and self._event_file_pattern:
            for file in tf.io.gfile.glob(f"{estimator.model_dir}/{self._event_file_pattern}"):
                for event in tf.train.summary_iterator(file):
                    scalars = {each.tag: each.simple_value for each in event.summary.value}
                    if "loss" in scalars and event.step != step:
                        yield scalars | {"global_step": event.step}
