"""Takes one step without its update, and looks at its examples, its gradients and its first NaN."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from estimator.data import Batch, count_rows
from estimator.data.batches import fields_of, is_dataclass, part_of
from estimator.model.context import Context, as_objective
from estimator.model.model_graph import ModelGraph
from estimator.model.protocol import Model
from estimator.model.step import Step
from estimator.model.update import Update
from estimator.optimizers.gradients import is_finite
from estimator.training.replay.result import Replay, falling
from estimator.training.replay.watched_feed import Microbatch, WatchedFeed, joined
from monitors.nan_loss import CULPRIT, GUARD

_ALONE = "The model's objective gives only a mean, so each example's loss is that of a batch of one, in eval mode."
_OTHER_LOSS = "The Step's loss is not the model's objective, so the loss of each example is unknown."


def observe(model: Model, train_step: Step, feed: WatchedFeed) -> Replay:
    """Every worker calls it. Afterwards the model's variables are of no further use."""
    graph = model.graph
    distribution = train_step.distribution
    norms: dict[str, float] = {}
    is_ours = train_step.gradient_update is not None
    spoiled = None if is_ours else _first_spoiled(graph)  # Ours leaves the weights as they are, to be read if need be.
    if is_ours:
        train_step.gradient_update = _Withheld(train_step.gradient_update, norms)
    feed.taken = []
    with contextlib.nullcontext([]) if is_ours else graph.watching_layers() as layers:
        output = train_step([GUARD] if is_ours else [])
    outputs = {name: output[name] for name in output if name not in (GUARD, CULPRIT)}
    loss = float(np.mean(np.asarray(outputs["loss"], np.float64)))

    parts = [each for each in feed.taken if not each.is_dummy]
    notes = []
    losses = None
    if is_ours and parts:
        with graph.watching_layers() as layers:
            losses, mean = _in_training(model, parts)
        if distribution.num_replicas == 1 and not _agree(mean, loss):
            losses = None
            notes = [_OTHER_LOSS]
        elif losses is None and not graph.is_sharded and (losses := _one_at_a_time(model, parts)) is not None:
            notes = [_ALONE]
    if graph.is_sharded and (dummies := [each for each in feed.taken if each.is_dummy]):
        _in_training(model, dummies)  # The other workers need this one's slices for their own rows.
    sources = _sources(parts, f" of worker {distribution.rank}" if distribution.num_replicas > 1 else "")

    suspects: list[str | None] = [None] * 5
    if not (math.isfinite(loss) and all(map(math.isfinite, norms.values()))):
        if is_ours:
            spoiled = _first_spoiled(graph)
        bad_rows = np.flatnonzero(~np.isfinite([] if losses is None else losses))
        suspects = [
            spoiled and f"variable {spoiled!r}, which an earlier step spoiled",
            _first_in_input(model, parts, sources),
            next(iter(layers), None),
            f"the loss of {sources[bad_rows[0]]}" if len(bad_rows) else None,
            "the loss" if not math.isfinite(loss) else _last_gradient(norms),
        ]
    ours = list(zip(sources, [None] * len(sources) if losses is None else losses.tolist(), strict=True))
    everyones, all_suspects = zip(*distribution.gather((ours, suspects)), strict=True)
    examples = sorted((each for own in everyones for each in own), key=lambda each: falling(each[1]))
    result = Replay(
        step=graph.steps_done + 1,
        batch=joined([each.raw for each in parts]) if parts else None,
        loss=loss,
        losses=losses,
        examples=[{"source": source, "loss": value} for source, value in examples],
        gradient_norms=norms,
        first_non_finite=next((found for kind in zip(*all_suspects, strict=True) for found in kind if found), None),
        outputs=outputs,
        notes=notes,
    )
    result.was_spoiled_earlier = any(own[0] for own in all_suspects)
    return result


def _first_spoiled(graph: ModelGraph) -> str | None:
    return next((name for name in graph.trainable_names() if not is_finite(graph.read(name))), None)


class _Withheld:
    """An Update that notes the gradients' norms, and then discards whatever it would have applied."""

    def __init__(self, update: Update, norms: dict[str, float]) -> None:
        self._update = update
        self._norms = norms
        self.apply = update.discard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._update, name)

    def compute(self, microbatches: list[Batch], guarded: bool) -> bool:
        is_finite = self._update.compute(microbatches, guarded)
        self._norms.update(self._update.gradient_norms())
        return is_finite


def _in_training(model: Model, parts: list[Microbatch]) -> tuple[np.ndarray | None, float]:
    """Repeats the forward pass with the step's own randomness. Returns what `loss` gave, if called, and the mean."""
    graph = model.graph
    as_trained = graph.with_layer_losses(graph.counting_tokens(model.objective))
    means = []
    shares = []
    losses = [np.empty(0)] * len(parts)
    weights = [np.empty(0)] * len(parts)

    def objective(place: int, variables: Any, features: Any, labels: Any, context: Context) -> None:
        with _noting(model, "loss") as results:
            result = as_objective(as_trained(variables, features, labels, context))
        rows = count_rows(features, labels)
        means.append(float(graph.to_host(result.loss)))
        shares.append(rows if result.weight is None else float(graph.to_host(result.weight)))
        if len(results) == 1 and np.size(values := graph.to_host(results[0])) == rows:
            losses[place] = np.ravel(values)
            name = model.weight_column_name
            weights[place] = np.ravel(graph.to_host(features[name])) if name else np.ones(rows)

    def repeat(worker: int) -> None:
        state = copy.deepcopy(graph.state)
        for index, place in enumerate(place for place, part in enumerate(parts) if part.worker == worker):
            context = graph.context(training=True, rank=worker, piece=index)
            context.state.update(state)
            graph.call(functools.partial(objective, place), copy.deepcopy(parts[place].prepared), context)
            state = context.state

    try:
        for worker in sorted({part.worker for part in parts}):
            with graph.as_worker(worker):
                repeat(worker)
    except NotImplementedError:  # The model has only a Step, with a loss_fn of its own.
        return None, -math.inf
    mean = float(np.dot(np.where(shares, means, 0), shares) / (sum(shares) or 1))
    if [len(each) for each in losses] != [part.size for part in parts]:
        return None, mean
    weight = np.concatenate(weights).astype(np.float64)
    return np.concatenate(losses) * (weight / (weight.mean() or 1)), mean


def _agree(mean: float, loss: float) -> bool:
    """Half precision and compiled code round differently."""
    return math.isclose(mean, loss, rel_tol=0.02, abs_tol=1e-6) or (mean != -math.inf and not math.isfinite(loss))


@contextlib.contextmanager
def _noting(owner: Any, method: str) -> Iterator[list[Any]]:
    """Collects what a method returns while the block runs."""
    results: list[Any] = []
    original = getattr(owner, method)
    own = vars(owner).get(method)

    @functools.wraps(original)
    def noting(*args: Any, **kwargs: Any) -> Any:
        results.append(original(*args, **kwargs))
        return results[-1]

    vars(owner)[method] = noting
    try:
        yield results
    finally:
        vars(owner).update({method: own}) if own else vars(owner).pop(method)


def _one_at_a_time(model: Model, parts: list[Microbatch]) -> np.ndarray | None:
    def loss_of(batch: Batch, row: int) -> float:
        features, labels = part_of(batch, lambda _: slice(row, row + 1))[1]
        return float(as_objective(model.graph.infer(model.objective, features, labels)).loss)

    if any(count_rows(*part.prepared) != part.size for part in parts):
        return None
    try:
        return np.array([loss_of(part.prepared, row) for part in parts for row in range(part.size)])
    except Exception:  # Any model is free to need more than one row, as a contrastive loss does.
        return None


def _sources(parts: list[Microbatch], suffix: str) -> list[str]:
    known = [source for part in parts for source in part.origins or [None] * part.size]  # type: ignore[list-item]
    return [source or f"row {row} of the batch{suffix}" for row, source in enumerate(known)]


def _first_in_input(model: Model, parts: list[Microbatch], sources: list[str]) -> str | None:
    """Looks at what the model got, since a `transform` may fill in gaps, but names the input's own column if it can."""
    start = 0
    to_host = model.graph.to_host
    for part in parts:
        if found := next(_bad_cells(to_host(part.prepared), part.size), None):
            row, column = found
            if row is None:
                return column
            own = [name for at, name in _bad_cells(to_host(part.raw), part.size, row) if at == row]
            column = column if column in own or not own else own[0]
            return f"{column} of {sources[start + row]} (row {start + row} of the batch)"
        start += part.size
    return None


def _bad_cells(batch: Batch, size: int, only_row: int | None = None) -> Iterator[tuple[int | None, str]]:
    """Yields the row and the name of the first value that is not finite in each array."""
    for label, leaf in _named_leaves(batch):
        if isinstance(leaf, np.ndarray) and not is_finite(leaf):
            places = np.argwhere(~np.isfinite(leaf))
            if leaf.shape[:1] != (size,):
                yield None, label
            for row, *rest in places[:1] if only_row is None else places[places[:, 0] == only_row][:1]:
                yield int(row), label + (f", column {', '.join(map(str, rest))}," if rest else "")


def _named_leaves(batch: Batch) -> Iterator[tuple[str, Any]]:
    def walk(name: str, value: Any, label: Callable[[str], str]) -> Iterator[tuple[str, Any]]:
        value = fields_of(value) if is_dataclass(value) else value
        if isinstance(value, Mapping | tuple | list):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(f"{name}.{key}" if name else str(key), item, label)
        else:
            yield label(name), value

    yield from walk("", batch[0], lambda name: f"input {name!r}")
    yield from walk("", batch[1], lambda name: f"label {name!r}" if name else "the label")


def _last_gradient(norms: Mapping[str, float]) -> str:
    """Backpropagation carries NaN towards the input, so it arose at the last variable that has it."""
    return f"the gradient of {[name for name, norm in norms.items() if not math.isfinite(norm)][-1]!r}"
