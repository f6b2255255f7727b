"""tf.contrib.tpu and tf.estimator.tpu, for scripts that run without a TPU when given `use_tpu=False`."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from estimator.backends.tensorflow.spec import EstimatorSpec, ModeKeys
from estimator.compat import config, model
from estimator.compat.contrib.training import HParams
from estimator.compat.unsupported import missing_from, refuse_given

InputPipelineConfig = enum.IntEnum("InputPipelineConfig", "PER_SHARD_V1 PER_HOST_V1 PER_HOST_V2 BROADCAST SLICED")


class TPUConfig(NamedTuple):
    """As in TensorFlow, none of these bears on a run without a TPU."""

    iterations_per_loop: Any = 2
    num_shards: int | None = None
    num_cores_per_replica: int | None = None
    per_host_input_for_training: Any = True
    tpu_job_name: str | None = None
    initial_infeed_sleep_secs: float | None = None


class RunConfig(config.RunConfig):
    def __init__(
        self,
        tpu_config: Any = None,
        evaluation_master: Any = None,
        master: Any = None,
        cluster: Any = None,
        **rest: Any,
    ) -> None:
        remote = {"master": master or None, "evaluation_master": evaluation_master or None, "cluster": cluster}
        refuse_given("RunConfig", "A TensorFlow model trains in this process, so leave it out", **remote)
        self.tpu_config = tpu_config or TPUConfig()
        super().__init__(**rest)


class TPUEstimatorSpec(EstimatorSpec):
    """An EstimatorSpec whose metrics are given as `(function, arguments)`, and whose Scaffold as a function."""

    def __new__(cls, *args: Any, eval_metrics: Any = None, scaffold_fn: Any = None, **rest: Any) -> "TPUEstimatorSpec":
        refuse_given("TPUEstimatorSpec", "Use tf.summary or a hook", host_call=rest.pop("host_call", None))
        if eval_metrics:
            function, given = eval_metrics
            rest["eval_metric_ops"] = function(**given) if isinstance(given, Mapping) else function(*given)
        rest["scaffold"] = scaffold_fn and scaffold_fn()
        return super().__new__(cls, *args, **rest)

    def as_estimator_spec(self) -> EstimatorSpec:
        return self


class TPUEstimator(model.Estimator):
    """An Estimator whose `params` hold each mode's `batch_size`."""

    def __init__(
        self,
        model_fn: Any = None,
        model_dir: Any = None,
        config: Any = None,
        params: Any = None,
        use_tpu: bool = True,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
        *,
        eval_on_tpu: bool = True,  # Like the next, it counts only with `use_tpu`.
        export_to_tpu: bool = True,
        warm_start_from: Any = None,
    ) -> None:
        refuse_given("TPUEstimator", "Give use_tpu=False, to train on the CPU or GPU", use_tpu=bool(use_tpu))
        super().__init__(model_fn, model_dir, config, params, warm_start_from)
        sizes = {ModeKeys.TRAIN: train_batch_size, ModeKeys.EVAL: eval_batch_size, ModeKeys.PREDICT: predict_batch_size}
        self._engine.params_by_mode = {mode: _with_batch_size(params or {}, size) for mode, size in sizes.items()}


def _with_batch_size(params: Any, size: int | None) -> Any:
    added = {"use_tpu": False, "batch_size": size} if size else {"use_tpu": False}
    return HParams(**params.values() | added) if isinstance(params, HParams) else {**params, **added}


__getattr__ = missing_from("tf.contrib.tpu")
