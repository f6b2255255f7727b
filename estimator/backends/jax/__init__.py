"""JaxEstimator: the same loop for any pytree and any optax optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

from estimator.data import Batch
from estimator.distribute import Distribution, VirtualWorkers
from estimator.errors import ConfigError, needs_extra
from estimator.estimator import Estimator
from estimator.model import checks, loading
from estimator.model.context import Context, Objective
from estimator.model.feed import Feed
from estimator.model.step import Step
from estimator.model.update import GradientStep
from estimator.run import Progress
from estimator.run_config import RunConfig
from estimator.storage import PathArg

with needs_extra("jax"):
    import optax

    from estimator.backends.jax import attributes
    from estimator.backends.jax.graph import JaxGraph, claim_gpu
    from estimator.backends.jax.step import JaxUpdate
    from estimator.backends.jax.virtual import VirtualJaxUpdate

__all__ = ["JaxEstimator"]


class JaxEstimator(Estimator):
    """An Estimator whose `build` returns a pytree, and whose `forward`, `loss` and `penalty` run inside jit.

    `context.rng` is a PRNG key, and each entry of `context.state` is a pytree of arrays.

    Args:
        optimizer: One from optax. The default is `optax.adam(1e-3)`.
    """

    _graph_type = JaxGraph
    graph: JaxGraph

    def __init__(
        self,
        model_dir: PathArg | None = None,
        config: RunConfig | None = None,
        params: Mapping[str, Any] | None = None,
        *,
        optimizer: Any = None,
        **options: Any,
    ) -> None:
        if optimizer is not None and not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise ConfigError(
                "The optimizer of a JaxEstimator comes from optax: optax.adam(1e-3), or in YAML "
                f"{{type: optax:adam, learning_rate: 1e-3}}. It cannot be {optimizer!r}."
            )
        if type(self).gradients is not Estimator.gradients:
            raise ConfigError(f"{type(self).__name__} defines `gradients`, but JAX derives them. Use jax.custom_vjp.")
        super().__init__(model_dir, config, params, optimizer=optimizer, **options)
        claim_gpu(self.config.cluster)

    def get_module(self, checkpoint_path: PathArg | None = None) -> Any:
        """Returns a pytree like that from `build`, in eval mode, with the weights that `evaluate` would use.

        With `ema_decay` they are the average. It has arrays of its own, so further training leaves it as it is. `build`
        gets zeros shaped like the run's first batch.
        """
        weights = self.load_predictor(checkpoint_path).weights
        graph: Any = self.graph
        if checkpoint := weights.checkpoint:
            with loading.dummy_features(Progress.of(checkpoint)) as features:
                graph = weights.graph_for(features)
            self.unload_predictor()  # Or its arrays would stay on the device beside the copies.
        with weights.running(graph):
            return graph.copy_for_inference()

    def make_step(self, dataset_fn: Callable[[], Any], distribution: Distribution) -> Step:
        def loss_fn(context: Context, batch: Batch) -> Objective:
            features, labels = batch
            with checks.explaining_batch_errors(features, self.graph.trained_shapes, lacks_labels=labels is None):
                return self.objective(context.variables, features, labels, context)

        update_type: Any = VirtualJaxUpdate if isinstance(distribution, VirtualWorkers) else JaxUpdate
        update = update_type(
            self.graph,
            loss_fn,
            self.optimizer or optax.adam(1e-3),
            distribution,
            clip_norm=self.gradient_clip_norm,
            accumulate_steps=self.accumulate_steps,
            weight_column_name=self.weight_column_name,
            copy_batches=not (isinstance(dataset_fn, Feed) and dataset_fn.preview().identity),
        )
        return GradientStep(dataset_fn, distribution, update, self.accumulate_steps)
