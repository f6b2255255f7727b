"""tf.estimator.inputs. A Dataset chooses the rows, so a checkpoint holds its position, and NumPy fetches them.

The arrays stay out of the graph, which could hold only 2 GB of them.
"""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimator.backends.tensorflow import tf
from estimator.compat.config import whole
from estimator.compat.unsupported import missing_from
from estimator.data.checksum import checksum_of
from estimator.data.containers import is_data_frame
from estimator.errors import ConfigError, DataError, check_optional_counts

__getattr__ = missing_from("tf.estimator.inputs")


def numpy_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
) -> Callable[[], Any]:
    """Shuffles whole epochs, so there is no queue. As in TensorFlow, each thread of a shuffle makes its own passes."""
    if not isinstance(shuffle, bool):
        raise ConfigError(f"shuffle must be given as True (to train) or False (to predict), not {shuffle!r}.")
    check_optional_counts(1, batch_size=whole(batch_size), num_epochs=whole(num_epochs), num_threads=num_threads)
    passes = num_epochs and whole(num_epochs) * (num_threads if shuffle else 1)

    def input_fn() -> Any:
        data = _arrays(x, "x") if y is None else (_arrays(x, "x"), _arrays(y, "y"))
        arrays = tf.nest.flatten(data)
        lengths = {len(each) for each in arrays}
        if len(lengths) != 1 or 0 in lengths:
            raise DataError(f"x and y need one number of rows, above 0, not {tf.nest.map_structure(len, data)}.")
        rows = _next_rows(lengths.pop(), whole(batch_size), passes, shuffle)
        content = tf.constant([checksum_of([data])])  # By which a run knows this input from another.
        types = [tf.string if each.dtype.kind in "OSU" else tf.as_dtype(each.dtype) for each in arrays]
        batch = tf.numpy_function(lambda rows, _: [each[rows] for each in arrays], [rows, content], types)
        for tensor, array in zip(batch, arrays, strict=True):
            tensor.set_shape([None, *array.shape[1:]])
        return tf.nest.pack_sequence_as(data, batch)

    return input_fn


def pandas_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
    target_column: str = "target",
) -> Callable[[], Any]:
    """Like `numpy_input_fn`, over a DataFrame. `target_column` only named the labels inside TensorFlow."""
    if not is_data_frame(x):
        raise ConfigError(f"x must be a DataFrame, not a {type(x).__name__}. For arrays, use numpy_input_fn.")
    if y is not None and not np.array_equal(x.index, y.index):
        raise DataError("The indexes of x and y differ, so their rows may not belong together. Align them.")
    labels = dict(y.copy()) if is_data_frame(y) else y
    return numpy_input_fn(dict(x.copy()), labels, batch_size, num_epochs, shuffle, queue_capacity, num_threads)


def _arrays(given: Any, name: str) -> Any:
    if isinstance(given, Mapping):
        return {key: _arrays(each, f"{name}[{key!r}]") for key, each in given.items()}
    array = np.asarray(given)
    if not array.ndim or (array.dtype == object and not all(isinstance(each, str | bytes) for each in array.flat)):
        raise DataError(f"{name} must have rows of only numbers or only text. Fill in any text that is missing.")
    return array


def _next_rows(count: int, batch_size: int, passes: int | None, shuffle: bool) -> Any:
    """Returns the row numbers of the next batch. An epoch's order follows from its number, so it need not be saved."""
    graph = tf.get_default_graph()
    seed = secrets.randbits(31) if graph.seed is None else graph.seed

    @tf.autograph.experimental.do_not_convert
    def shuffled(epoch: Any) -> Any:
        key = tf.stack([tf.constant(seed, tf.int64), epoch])
        return tf.data.Dataset.from_tensor_slices(
            tf.compat.v2.random.experimental.stateless_shuffle(tf.range(count, dtype=tf.int64), key)
        )

    if shuffle:
        rows = tf.data.Dataset.range(passes or 2**62).flat_map(shuffled).repeat(1 if passes else None)
    else:
        rows = tf.data.Dataset.range(count).repeat(passes)
    iterator = tf.data.make_initializable_iterator(rows.batch(batch_size))
    graph.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)  # Which every Scaffold runs.
    return iterator.get_next()
