"""TensorFlow's own checkpoints in a model_dir: a copy of each of ours for its tools, and those that it left there.

A copy has a marker file beside it. The marker is made first and removed last, and names its source once the copy is
whole. So a copy is never taken for a checkpoint that TensorFlow trained, and any kill is mended by the next `sync`.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from google.protobuf import text_format

from estimator import storage
from estimator.backends.tensorflow import tf
from estimator.backends.tensorflow.variables import under_tensorflows_names
from estimator.run import Run
from estimator.run.checkpoints import format
from estimator.run.readers import variables_of

_MARKER = ".copy"


def prefix_for(model_dir: Path, step: int) -> Path:
    return model_dir / f"model.ckpt-{step}"


def sync(run: Run) -> None:
    """Makes the copies match the run's checkpoints. In an object store there are none."""
    if storage.is_url(run.path):
        return
    wanted = {prefix_for(run.path, manifest.step): (folder, manifest) for folder, manifest in run.manifests()}
    for prefix, (folder, manifest) in wanted.items():
        marker = _marker_of(prefix)
        source = json.dumps(manifest.files[f"{format.VARIABLES}.safetensors"]).encode()
        if not (marker.exists() and marker.read_bytes() == source and _exists(prefix)):
            storage.write_atomically(marker, b"")
            _write(prefix, variables_of(format.read(folder, (format.VARIABLES,))))
            storage.write_atomically(marker, source)
    if wanted:
        _list(run.path, [*trained_by_tensorflow(run.path), *reversed(wanted)])
    for marker in run.path.glob(f"model.ckpt-*{_MARKER}"):
        if marker.with_suffix("") not in wanted:
            for file in run.path.glob(f"{marker.stem}.[di]*"):
                file.unlink()
            marker.unlink()


def trained_by_tensorflow(model_dir: Path) -> list[Path]:
    """Returns the prefixes of those that are no copies, oldest first. The folder may have moved since."""
    state = None if storage.is_url(model_dir) else tf.train.get_checkpoint_state(str(model_dir))
    listed = [*state.all_model_checkpoint_paths, state.model_checkpoint_path] if state else []
    prefixes = dict.fromkeys(model_dir / Path(each).name for each in listed)
    return [each for each in prefixes if _exists(each) and not _marker_of(each).exists()]


def add(model_dir: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes a checkpoint as if TensorFlow had trained it. `arrays` has the global step."""
    prefix = prefix_for(model_dir, int(arrays["global_step"]))
    _write(prefix, arrays)
    _list(model_dir, [*trained_by_tensorflow(model_dir), prefix])


def _exists(prefix: Path) -> bool:
    return prefix.with_name(f"{prefix.name}.index").exists()


def _marker_of(prefix: Path) -> Path:
    return prefix.with_name(prefix.name + _MARKER)


def _list(model_dir: Path, prefixes: list[Path]) -> None:
    """The names are relative, so that the folder can move."""
    names = list(dict.fromkeys(each.name for each in prefixes))
    state = tf.train.get_checkpoint_state(str(model_dir))
    if not state or [Path(each).name for each in state.all_model_checkpoint_paths] != names:
        state = tf.train.generate_checkpoint_state_proto(str(model_dir.absolute()), names[-1], names)
        storage.write_atomically(model_dir / "checkpoint", text_format.MessageToString(state).encode())


def _write(prefix: Path, arrays: Mapping[str, np.ndarray]) -> None:
    named = under_tensorflows_names(arrays)
    with tf.Graph().as_default(), tf.Session() as session:
        feeds = {tf.placeholder(tf.as_dtype(array.dtype)): array for array in named.values()}
        whole = [""] * len(named)
        save = tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=list(named), shape_and_slices=whole, tensors=[*feeds])
        session.run(save, feeds)
