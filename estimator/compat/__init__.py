"""TensorFlow 1.15's names over ours: `import estimator.compat as tf`. See docs/migration.md.

Nothing else in the package imports this one.
"""

import contextlib
import importlib
from typing import Any

from estimator import FixedLenFeature, VarLenFeature
from estimator.compat import (
    app,
    contrib,
    data,
    estimator,
    feature_column,
    files,
    logging,
    metrics,
    ops,
    parsing,
    tensors,
    train,
)
from estimator.compat.app import flags
from estimator.compat.config import ConfigProto
from estimator.compat.engine import Reduction
from estimator.compat.logging import get_logger
from estimator.compat.ops import (
    cast,
    clip_by_value,
    concat,
    constant,
    convert_to_tensor,
    decode_raw,
    expand_dims,
    identity,
    placeholder,
    reshape,
    squeeze,
    stack,
    where,
)
from estimator.compat.parsing import decode_csv, parse_example, parse_single_example
from estimator.compat.tensors import DType, Tensor, as_dtype
from estimator.compat.unsupported import Namespace, missing_from

__version__ = VERSION = "1.15.5"


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands for a setting of the default graph, which never reached an Estimator's own."""


def _scope(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


globals().update(ops.TOP_LEVEL)
globals().update({name: DType(name) for name in ("bool", "string", "float16", "float32", "float64", "uint8")})
globals().update({f"int{bits}": DType(f"int{bits}") for bits in (8, 16, 32, 64)})
double, newaxis = DType("float64"), None
SparseTensor, GPUOptions = ops.sparse_tensor, ConfigProto
string_to_number, sparse_tensor_to_dense = ops.to_number, ops.to_dense
name_scope = device = _scope
set_random_seed = reset_default_graph = disable_v2_behavior = _do_nothing
enable_eager_execution = disable_eager_execution = _do_nothing

_itself = importlib.import_module(__name__)
compat = Namespace("tf.compat", v1=_itself, as_bytes=tensors.as_bytes, as_str=tensors.as_text, as_text=tensors.as_text)
dtypes = Namespace("tf.dtypes", cast=cast, **{k: v for k, v in globals().items() if isinstance(v, DType)})
gfile = files.OLD
io = python_io = Namespace(
    "tf.io",
    FixedLenFeature=FixedLenFeature,
    VarLenFeature=VarLenFeature,
    parse_example=parse_example,
    parse_single_example=parse_single_example,
    decode_csv=decode_csv,
    decode_raw=decode_raw,
    TFRecordWriter=parsing.TFRecordWriter,
    TFRecordOptions=parsing.record_options,
    TFRecordCompressionType=Namespace("tf.io.TFRecordCompressionType", NONE="", GZIP="GZIP", ZLIB="ZLIB"),
    tf_record_iterator=parsing.tf_record_iterator,
    gfile=files.NEW,
)
keras = Namespace("tf.keras", **{name: Namespace(f"tf.keras.{name}") for name in ("utils", "datasets", "optimizers")})
losses = Namespace("tf.losses", Reduction=Reduction)
math = Namespace("tf.math", **ops.MATH)
nn = Namespace("tf.nn", **ops.ACTIVATIONS)
random = Namespace("tf.random", set_random_seed=_do_nothing)
sparse = Namespace("tf.sparse", SparseTensor=SparseTensor, to_dense=ops.to_dense)
strings = Namespace("tf.strings", to_number=ops.to_number)
summary = Namespace("tf.summary", FileWriterCache=Namespace("tf.summary.FileWriterCache", clear=_do_nothing))

__getattr__ = missing_from("tf")
