"""An `input_fn` inside a graph, and the Cursor through which a run knows it and saves its position.

A step fetches its own batch, so the cursor yields none. The position is each iterator's serialized state, which holds
the shuffle buffer. TensorFlow cannot serialize a generator, and at the end of an epoch it leaves out which epoch a
shuffle has reached. Then the position is the last whole state, or the start, and the batches to read again from there.
"""

import contextlib
import functools
import glob
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from estimator.backends.tensorflow import nodes, records, tf
from estimator.data import Batch
from estimator.data.checksum import checksum_of
from estimator.errors import DataError

_NO_BATCH: Batch = ({"batch": np.zeros(1)}, None)
_FAIL_ON_EXTERNAL_STATE = 2  # The policy that only warns would resume in the wrong place.
_RESHUFFLING = ("ShuffleDataset", "ShuffleAndRepeatDataset", "RandomDatasetV2")
_EPOCH_KEY = b"epoch_num_random_samples"  # In the state of each of those, for as long as its iterator lives.
_RETRIES = 8  # The batches after which a state that was not whole at a save is taken again, for the next save.
_OPAQUE = ("PyFunc", "PyFuncStateless", "EagerPyFunc", "Placeholder")
_MOST_FILES = 1024

_log = logging.getLogger(__name__)


class Initializer(tf.train.SessionRunHook):
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._iterator.initializer)


def build_input(input_fn: Callable[[], Any]) -> tuple[Any, Any, list[Any]]:
    """Calls `input_fn` in the default graph. Returns the features, the labels, and the hooks that start the input."""
    try:
        result, hooks = _as_tensors(input_fn())
    except RuntimeError as error:
        if "EagerTensor" not in str(error):
            raise
        result, hooks = _as_tensors(_copied_in(input_fn))
    except ValueError as error:
        if "of the iterator is different from the graph" not in str(error):
            raise
        result, hooks = _with_iterators_over_copies(input_fn)
    if not isinstance(result, list | tuple):
        return result, None, hooks
    if len(result) != 2:
        raise DataError(f"input_fn must give features, or (features, labels), and not {len(result)} values.")
    return result[0], result[1], hooks


def _as_tensors(result: Any) -> tuple[Any, list[Any]]:
    if not isinstance(result, tf.compat.v2.data.Dataset):
        return result, []
    iterator = tf.data.make_initializable_iterator(result)
    return iterator.get_next(), [Initializer(iterator)]


def _with_iterators_over_copies(input_fn: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """Calls an `input_fn` that returns a Dataset from outside as it is, or makes its own iterator over one."""
    hooks = []

    def make_iterator(dataset: Any) -> Any:
        iterator = tf.data.make_initializable_iterator(_copied_in(lambda: dataset))
        hooks.append(Initializer(iterator))
        return iterator

    name = "make_one_shot_iterator"
    with mock.patch.object(tf.data, name, make_iterator), mock.patch.object(tf.data.Dataset, name, make_iterator):
        result = input_fn()
    return make_iterator(result).get_next() if isinstance(result, tf.compat.v2.data.Dataset) else result, hooks


def _copied_in(input_fn: Callable[[], Any]) -> Any:
    """Copies into the graph a Dataset that was made outside `input_fn`."""

    def serialize() -> tuple[Any, Any]:
        dataset = input_fn()
        if not (isinstance(dataset, tf.compat.v2.data.Dataset) and tf.executing_eagerly()):
            raise DataError("input_fn uses a tensor or a Dataset that was made outside it. Make that inside.")
        variant = tf.data.experimental.to_variant(dataset)
        graph_def = tf.GraphDef.FromString(tf.raw_ops.DatasetToGraphV2(input_dataset=variant).numpy())
        for value in (node.attr["value"].tensor for node in graph_def.node if node.op == "Const"):
            if value.dtype == tf.string:  # They come packed in a way that Python cannot read.
                value.CopyFrom(tf.make_tensor_proto(tf.io.parse_tensor(value.SerializeToString(), tf.string).numpy()))
        return graph_def, dataset.element_spec

    with ThreadPoolExecutor(1) as eager:  # Another thread has no default graph.
        graph_def, element_spec = eager.submit(serialize).result()
    result = graph_def.node.pop().input[0]
    _seed_shuffles(graph_def)
    variant = tf.import_graph_def(graph_def, return_elements=[f"{result}:0"])[0]
    return tf.data.experimental.from_variant(variant, element_spec)


def _seed_shuffles(graph_def: Any) -> None:
    """Makes the shuffles that were given no seed follow the default graph's."""
    values = {node.name: node.attr["value"].tensor.int64_val for node in graph_def.node if node.op == "Const"}
    shuffles = [node for node in graph_def.node if node.op.startswith("Shuffle")]
    for number, shuffle in enumerate(shuffles, 1):
        seed, seed2 = (values[name] for name in shuffle.input[2:4])
        if not (seed[0] or seed2[0]):
            seed[0] = tf.get_default_graph().seed or 0
            seed2[0] = number


def reads_batches(graph: Any) -> bool:
    """Tells whether a graph's input moves on with each run, as opposed to being constants."""
    return bool(reads_in(graph)) or bool(graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS))


def is_endless(session: Any, cardinalities: list[Any]) -> bool:
    return bool(cardinalities) and all(
        each == tf.data.experimental.INFINITE_CARDINALITY for each in session.run(cardinalities)
    )


def cardinalities_in(graph: Any) -> list[Any]:
    """Returns the length of each Dataset that an initializable iterator reads, unless that has to be fed."""
    datasets = [each.inputs[0] for each in graph.get_operations() if each.type == "MakeIterator"]
    is_fed = any(each.type == "Placeholder" for each in nodes.ancestors(dataset.op for dataset in datasets))
    return [] if is_fed else [tf.raw_ops.DatasetCardinality(input_dataset=each) for each in datasets]


def reads_in(graph: Any) -> list[Any]:
    return [each for each in graph.get_operations() if each.type in ("IteratorGetNext", "IteratorGetNextSync")]


class GraphCursor:
    """See `Cursor`. Make it in the graph, just after `input_fn` has run.

    Attributes:
        began: The step at which the input started from its beginning.
        batches: How many have been taken since.
        nodes: All that make the input.
    """

    split = None
    endless = False
    remaining = None
    epoch_length = None
    epoch = 0
    description = "a TensorFlow input"

    def __init__(self, input_fn: Callable[..., Any], results: Any, began: int) -> None:
        graph = tf.get_default_graph()
        self.began = began
        self.batches = 0
        tensors = [each for each in tf.nest.flatten(results, expand_composites=True) if tf.is_tensor(each)]
        starts = [each for each in graph.get_operations() if each.type == "MakeIterator"]
        starts += [op for each in graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS) for op in each.enqueue_ops]
        starts += graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS)
        self.nodes = nodes.with_functions(nodes.ancestors([*(each.op for each in tensors), *starts]))
        self._input_fn = input_fn
        self._seed = graph.seed
        self._session: Any = None
        self._saved: Mapping[str, Any] = {}
        self._reads = reads_in(graph)
        self._cardinalities = cardinalities_in(graph)
        self._shuffles = sum(node.op.startswith(_RESHUFFLING) for node in self.nodes)
        self._whole: dict[str, Any] = {"iterators": None, "iterators_at": 0}
        self._retries = 0
        self._states = []
        self._restores = {}
        for iterator in dict.fromkeys(each.inputs[0] for each in self._reads):
            state = tf.raw_ops.SerializeIterator(
                resource_handle=iterator, external_state_policy=_FAIL_ON_EXTERNAL_STATE
            )
            self._states.append(tf.io.serialize_tensor(state))
            given = tf.placeholder(tf.string, [])
            parsed = tf.io.parse_tensor(given, tf.variant)
            self._restores[given] = tf.raw_ops.DeserializeIterator(resource_handle=iterator, serialized=parsed)

    # What the input is known by.

    identity = "0-graph"

    @functools.cached_property
    def checksum(self) -> str:
        """That of the arrays in the graph and of the files that it names."""
        arrays = [each for each in self._constants if each.ndim]
        return checksum_of([[_files_in(each) or each for each in arrays], list(map(_files_in, self._constants))])

    def settings(self) -> dict[str, Any]:
        """Another version builds another graph from the same code, so it has a key of its own."""
        scalars = [each.item() for each in self._constants if not (each.ndim or _files_in(each))]
        pipeline = [[node.op for node in self.nodes], [each for each in scalars if each != self._seed]]
        return {f"pipeline_{tf.__version__.replace('.', '_')}": "#" + checksum_of([repr(pipeline)])[-8:]}

    def functions(self) -> dict[str, Any]:
        return {"input_fn": self._input_fn} if any(node.op in _OPAQUE for node in self.nodes) else {}

    @functools.cached_property
    def _constants(self) -> list[np.ndarray]:
        values = [node.attr["value"].tensor for node in self.nodes if node.op == "Const"]
        return [tf.make_ndarray(each) for each in values if tf.as_dtype(each.dtype).is_numpy_compatible]

    # Its position.

    def peek(self) -> Batch:
        return _NO_BATCH

    take = peek

    def epochs_done(self) -> int:
        return 0

    def count_batch(self) -> None:
        self.batches += 1
        if self._retries:
            self._retries = 0 if self._take_state() else self._retries - 1

    def state_dict(self) -> dict[str, Any]:
        if not self._session:
            return dict(self._saved)
        self._retries = 0 if self._take_state() else _RETRIES
        position = {"began": self.began, "batches": self.batches, "endless": self._is_endless}
        return position | self._whole | {"pipeline": [self.checksum, self.settings()]}

    def _take_state(self) -> bool:
        """Keeps the iterators' state if it is whole, and tells whether it is."""
        try:
            states = self._session.run(self._states)
        except tf.errors.OpError:
            return False
        is_whole = sum(each.count(_EPOCH_KEY) for each in states) >= self._shuffles
        if is_whole:
            arrays = [np.frombuffer(each, np.uint8) for each in states]
            self._whole = {"iterators": arrays, "iterators_at": self.batches}
        return is_whole

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("began") == self.began:
            self._saved = state

    def start(self, session: Any) -> None:
        """Goes to the saved position, once the session's hooks have initialised the iterators."""
        self._session = session
        self._is_endless = is_endless(session, self._cardinalities)
        saved = self._saved
        if not saved:
            return
        checksum, settings = saved["pipeline"]
        is_same_version = settings.keys() == self.settings().keys()
        if checksum != self.checksum or (is_same_version and settings != self.settings()):
            return
        self.batches = saved["batches"]
        if saved["iterators"] is not None and is_same_version:
            feeds = dict(zip(self._restores, (each.tobytes() for each in saved["iterators"]), strict=True))
            session.run(list(self._restores.values()), feeds)
            self._whole = {
                "iterators": [each.copy() for each in saved["iterators"]],
                "iterators_at": saved["iterators_at"],
            }
        if self._reads and (count := self.batches - self._whole["iterators_at"]):
            _log.info("Reading %d batches again, as TensorFlow could not save the input's position.", count)
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for _ in range(count):
                    session.run(self._reads)
            self._retries = _RETRIES

    def close(self) -> None:
        """The session is the graph's to close."""


def _files_in(constant: np.ndarray) -> list[str | None]:
    """Returns the content of the files that a text constant names or matches, so that they may move but not change."""
    if constant.dtype != object or not constant.size:
        return []
    names = constant.ravel()[:: -(-constant.size // _MOST_FILES)]
    contents = []
    for name in (each.decode(errors="replace") for each in names):
        is_pattern = "/" in name and len(name) < 4096 and "\0" not in name and any(each in name for each in "*?[")
        paths = sorted(glob.glob(name))[:_MOST_FILES] if is_pattern else [name]
        if not any(found := [records.content_of(Path(each), len(names) * len(paths)) for each in paths]):
            return []
        contents += found
    return contents
