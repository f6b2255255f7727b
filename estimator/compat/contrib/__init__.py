"""tf.contrib: `learn`, and the few other parts that scripts with an Estimator need. Most are TensorFlow's own."""

from typing import Any

from estimator.backends.tensorflow import tf
from estimator.compat import early_stopping
from estimator.compat.contrib import clipping, layers, learn, lookup, metrics, tpu, training
from estimator.compat.modules import module
from estimator.compat.training import InMemoryEvaluatorHook, add_metrics
from estimator.compat.unsupported import missing_from


def _names_in(*modules: Any) -> dict[str, Any]:
    return {name: getattr(each, name) for each in modules for name in dir(each) if not name.startswith("_")}


def _map_and_batch(
    map_func: Any,
    batch_size: Any,
    num_parallel_batches: Any = None,
    drop_remainder: Any = False,
    num_parallel_calls: Any = None,
) -> Any:
    """As two transformations, since only a plain `map` resumes its random operations exactly."""
    calls = num_parallel_calls or batch_size * (num_parallel_batches or 1)
    return lambda dataset: dataset.map(map_func, calls).batch(batch_size, drop_remainder)


data = module("tf.contrib.data", **_names_in(tf.data, tf.data.experimental) | {"map_and_batch": _map_and_batch})
framework = module(
    "tf.contrib.framework",
    get_global_step=tf.train.get_global_step,
    get_or_create_global_step=tf.train.get_or_create_global_step,
    init_from_checkpoint=tf.train.init_from_checkpoint,
    list_variables=tf.train.list_variables,
    load_variable=tf.train.load_variable,
    nest=tf.nest,
)
rnn = module(
    "tf.contrib.rnn",
    **_names_in(tf.nn.rnn_cell),
    static_rnn=tf.nn.static_rnn,
    static_bidirectional_rnn=tf.nn.static_bidirectional_rnn,
)
estimator = module(
    "tf.contrib.estimator",
    add_metrics=add_metrics,
    clip_gradients_by_norm=clipping.Clipped,
    InMemoryEvaluatorHook=InMemoryEvaluatorHook,
    **early_stopping.HOOKS,
)

__getattr__ = missing_from("tf.contrib")
