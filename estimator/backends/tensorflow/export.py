"""Writes a graph for serving as a SavedModel, with a checksum by which the same export is known again."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from estimator import storage
from estimator.backends.tensorflow import nodes, sessions, tf
from estimator.backends.tensorflow.model import ModelFnEstimator
from estimator.data.checksum import checksum_of
from estimator.errors import ConfigError, NotFittedError
from estimator.run.setup import files


class SavedModel:
    """The default graph, with its weights put into `session`. `extra` maps names in assets.extra to their sources."""

    def __init__(self, session: Any, scaffold: Any, signatures: Mapping[str, Any], extra: Mapping[Any, Any]) -> None:
        self._session = session
        self._signatures = signatures
        self._saver, self._variables = sessions.saved_variables(scaffold.saver)
        self._main_op = scaffold.local_init_op
        if self._main_op is None:
            self._main_op = tf.train.Scaffold.default_local_init_op()
        self._assets = tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS)
        self._extra = {Path(os.fsdecode(name)): storage.resolve(source) for name, source in extra.items()}
        for name, source in self._extra.items():
            if name.is_absolute() or ".." in name.parts or not storage.is_file(source):
                raise ConfigError(f"assets_extra maps a name inside the export to a file, and not {name} to {source}.")

    def restore(self, model: ModelFnEstimator, checkpoint_path: Any) -> None:
        if weights := model.find_weights(checkpoint_path):
            if sessions.missing_from(weights, self._variables):
                self._session.run(tf.global_variables_initializer())
            sessions.restore(self._session, self._variables, weights)
        elif model.warm_start:
            model.warm_start()
            self._session.run(tf.global_variables_initializer())
        else:
            raise NotFittedError(f"There is no checkpoint in {model.model_dir}. Train first, or check model_dir.")

    def checksum(self) -> str:
        """That of the graph, the signatures, the weights and the assets."""
        graph = nodes.with_functions(self._session.graph.get_operations())
        signatures = {name: str(each) for name, each in self._signatures.items()}
        assets = [storage.resolve(path) for path in self._session.run(self._assets)]
        contents = [files.content_of(each) for each in (*assets, *self._extra.values())]
        described = repr([signatures, self._main_op.name, list(map(str, self._extra)), contents])
        parts = [described, b"".join(part for node in graph for part in _identity(node))]
        return checksum_of([parts, self._variables.read(self._session)])

    def save(self, folder: Path, *, as_text: bool, strip_default_attrs: bool) -> None:
        builder = tf.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            self._session,
            [tf.saved_model.SERVING],
            self._signatures,
            self._assets,
            main_op=self._main_op,
            strip_default_attrs=strip_default_attrs,
            saver=self._saver,
        )
        builder.save(as_text)
        for name, source in self._extra.items():
            target = folder / "assets.extra" / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with storage.local_name(source) as local:
                shutil.copyfile(local, target)


def _identity(node: Any) -> Iterator[bytes]:
    """Leaves out the names of tables and functions, which TensorFlow makes anew for each graph."""
    yield repr([node.op, list(node.input)]).encode()
    for key, value in sorted(node.attr.items()):
        if key != "shared_name" and not (key.startswith("_") or value.func.name or value.list.func):
            yield value.SerializeToString(deterministic=True)
