"""Opens the canned runs that `estimator.compat` stored before it ran on TensorFlow, with our models' variables.

Such a run is read as it is. To train on, its last checkpoint is first written as one of TensorFlow's, and only then is
the run moved to `previous`. So after a kill at any point, one of the two is whole.
"""

import re
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimator import storage
from estimator.backends.tensorflow import checkpoints, sessions, tf
from estimator.backends.tensorflow.model import ModelFnEstimator
from estimator.compat.towers import CannedModel
from estimator.compat.unsupported import refuse
from estimator.errors import VariablesChanged, listed
from estimator.run import Run
from estimator.run.checkpoints import directory, format
from estimator.run.checkpoints.format import Checkpoint
from estimator.tabular.warm_start.state import CannedState

_RENAMED = r"_normalized_\d+"  # A feature had a further name for each function that it was read through.
_SPELLINGS = {  # From the stored names, or from contrib's, to tf.estimator's.
    _RENAMED: "",
    r"^linear/(?=/|_bucketized)": "linear/x",
    r"^linear/bias_weight$": "linear/linear_model/bias_weights",
    r"^linear/([^/]+)/weights?$": r"linear/linear_model/\1/weights",
    r"(_columns)/([^/]+)/weights$": r"\1/input_layer/\2/embedding_weights",
    r"^(dnn/\w+)/weights$": r"\1/kernel",
    r"/biases$": "/bias",
}
_SLOTS = {  # For each that was stored, TensorFlow's names.
    "accumulator": "Adagrad ProximalAdagrad Ftrl",
    "linear": "Ftrl_1",
    "first_moment": "Adam",
    "second_moment": "Adam_1",
    "velocity": "Momentum",
    "squared_gradient": "Adadelta",
    "squared_update": "Adadelta_1",
    "rms": "RMSProp",
    "momentum": "RMSProp_1 RMSProp_2",
    "mean": "RMSProp_1",  # Of the centered rule, in which it comes before the momentum.
}


class CannedEstimator(ModelFnEstimator):
    model_fn: CannedModel

    def find_weights(self, checkpoint_path: Any = None) -> sessions.Weights | None:
        if checkpoint_path is None and self.stored_run.unfinished_move():
            return self._tensorflows_weights()
        found = super().find_weights(checkpoint_path)
        if not (found and (stored := read(found.source))):
            return found
        arrays = self._translated(stored, with_slots=False)
        return sessions.Weights(arrays, arrays.__getitem__, found.source)

    def train(
        self, input_fn: Any, given: Sequence[Any], steps: int | None, max_steps: int | None, listeners: Sequence[Any]
    ) -> None:
        run = self.stored_run
        earlier = run.previous_runs()[-1:]
        if run.unfinished_move():
            with run.locked():
                run.move_to_previous()
        for each in [run, *earlier] if steps else ():
            if (last_step := _unfinished_call(each, steps)) > run.saved_step():
                steps = None
                max_steps = last_step
                break
        if stored := read(run.path):
            ended = run.outcome()
            had_ended = ended and not ended.is_cut_short and _last_call(stored)["last_step"] == max_steps
            if max_steps and (stored.manifest.step >= max_steps or had_ended):
                self._translated(stored, with_slots=False)  # Which refuses a model that is another now.
                return
            if storage.is_url(run.path):
                refuse(f"training on in {run.path}, which an earlier release stored", "Copy it to a local folder first")
            with run.locked():
                checkpoints.add(run.path, self._translated(stored, with_slots=True))
                run.move_to_previous()
        super().train(input_fn, given, steps, max_steps, listeners)

    def _translated(self, stored: Checkpoint, *, with_slots: bool) -> dict[str, np.ndarray]:
        """Builds the model to learn its names. Ftrl derives its weights from its slots, so those must come along."""
        model = self.model_fn
        with self.new_graph(), self.building():
            logits = model.logits(_placeholders([each for tower in model.towers for each in tower.columns]), True)
            built = {each.op.name.removesuffix("/part_0"): each.shape.as_list() for each in tf.trainable_variables()}
            if with_slots:
                model.train_op(tf.reduce_sum(logits))
            names = sessions.saved_variables()[1].names
            betas = {
                each.op.name: tf.get_static_value(each.initial_value) for each in tf.global_variables(r".*beta\d_power")
            }
        deep = [each.name for tower in model.towers if tower.scope == "dnn" for each in tower.columns]
        order = [re.sub("^(?=$|_bucketized)", "x", name) for name in deep]  # contrib's feature "" was stored as "x".
        old = _arrays_of(stored, order)
        shapes = {(_spelled(name), *shape) for name, shape in built.items()}
        if changed := shapes ^ {(name, *each.shape) for name, each in old.items() if "@" not in name and each.ndim}:
            differing = listed(sorted({name for name, *_ in changed}))
            raise VariablesChanged(f"The model is not the one in {stored.path}: see {differing}. Use a new model_dir.")
        arrays = {name: old[_spelled(name)] for name in [*built, "global_step"]}
        for owner in built:
            slots = {name: f"{_spelled(owner)}@{name.split('/')[-1]}" for name in names if name.startswith(f"{owner}/")}
            arrays |= {name: old[slot] for name, slot in slots.items() if slot in old}
        updates = stored.parts[format.OPTIMIZER].state().get("updates", 0)
        return arrays | {name: np.array(beta ** (updates + 1), np.float32) for name, beta in betas.items()}


def read(path: Any) -> Checkpoint | None:
    """Returns the checkpoint at `path`, or a model_dir's latest, if it is of such a run."""
    run = Run(path)
    which = run.path if directory.is_committed(run.path) else "latest"
    found = run.read(which, (format.MODEL,))
    model = found.parts.get(format.MODEL) if found else None
    return run.read(which) if model and "reading" in model.state() else None


def for_warm_start(path: str) -> str:
    """Returns `path`, or for such a run a folder in TensorFlow's format, which lasts as long as the default graph."""
    stored = read(path)
    if not stored:
        return path
    folder = tempfile.mkdtemp()
    weakref.finalize(tf.get_default_graph(), shutil.rmtree, folder)
    checkpoints.add(Path(folder), _arrays_of(stored))
    return folder


def _arrays_of(stored: Checkpoint, order: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Returns them under tf.estimator's names, and slots as "variable@slot". `order` is the input layer's."""
    arrays = {_spelled(name): each for name, each in stored.parts[format.VARIABLES].arrays.items()}
    for name, slots in stored.parts[format.OPTIMIZER].state()["slots"].items():
        for ours, theirs in _SLOTS.items():
            arrays |= {f"{_spelled(name)}@{each}": slots[ours] for each in theirs.split() if ours in slots}
    columns = CannedState.of(stored.parts[format.MODEL].state()).columns.get("dnn", ())
    inputs = [re.sub(_RENAMED, "", column.name) for column in columns for _ in range(column.width)]
    places = list(order) if set(order) == set(inputs) else sorted(set(inputs))
    rows = sorted(range(len(inputs)), key=lambda row: places.index(inputs[row]))
    first = "dnn/hiddenlayer_0/kernel" if "dnn/hiddenlayer_0/kernel" in arrays else "dnn/logits/kernel"
    arrays |= {name: each[rows] for name, each in arrays.items() if name.startswith(first)}
    return arrays | {"global_step": np.array(stored.manifest.step, np.int64)}


def _last_call(stored: Checkpoint) -> dict[str, Any]:
    return stored.parts[format.MODEL].state()["reading"]


def _unfinished_call(run: Run, steps: int | None) -> int:
    """Returns the step at which a stored call with these `steps` was to end, if it was cut short, or else 0."""
    ended = run.outcome()
    stored = (ended is None or ended.is_cut_short) and read(run.path)
    return _last_call(stored)["last_step"] if stored and _last_call(stored)["steps"] == steps else 0


def _spelled(name: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _placeholders(columns: Sequence[Any]) -> dict[str, Any]:
    """A cross takes a feature in any form, but describes it as sparse text. So every other description wins."""
    specs = [item for each in columns for item in tf.feature_column.make_parse_example_spec([each]).items()]
    specs.sort(key=lambda item: (hasattr(item[1], "shape"), item[1].dtype != tf.string))
    return {
        key: tf.placeholder(spec.dtype, [None, *spec.shape])
        if hasattr(spec, "shape")
        else tf.sparse_placeholder(spec.dtype, [None, None])
        for key, spec in specs
    }
