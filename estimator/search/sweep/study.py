"""The search by Optuna's samplers and pruners.

The study lives in memory, and each run replays sweep.json into a new one. So nothing on disk depends on Optuna's
version, no pickled sampler is read, and a sampler still resumes from exactly the state that it had when killed.
"""

import dataclasses
import importlib.util
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from estimator.config import annotations, checks, names
from estimator.config.document import Node
from estimator.errors import suggest
from estimator.search.sweep.definition import Definition, Search
from estimator.search.sweep.record import Trial
from estimator.search.sweep.space import Choices, Range, Values, round_float

_SAMPLERS = ["grid", "RandomSampler", "TPESampler", "GPSampler", "QMCSampler", "CmaEsSampler", "NSGAIISampler"]
_PRUNERS = [f"{k}Pruner" for k in ("Median", "Percentile", "SuccessiveHalving", "Hyperband", "Threshold", "Patient")]
_NESTED = {"wrapped_pruner", "independent_sampler"}  # Arguments that are a pruner or sampler themselves.
# Packages that Optuna imports lazily, so that a missing one would show only some trials into the sweep.
_REQUIREMENTS = {"GPSampler": ["scipy", "torch"], "QMCSampler": ["scipy"], "CmaEsSampler": ["cmaes"]}
_MAX_DUPLICATES = 5  # After this many proposals of values that were already tried, a random sampler takes over.


class Study(Search):
    """A Search by Optuna. Earlier trials outside the current ranges are not replayed, as Optuna would reject them."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        sampler = definition.sampler
        pruner = definition.pruner
        self._space = definition.space
        self._metric = definition.metric
        self._sampler = _build(sampler, optuna.samplers.BaseSampler, _SAMPLERS) if sampler else None
        self._random = optuna.samplers.RandomSampler(seed=1)
        self._study = optuna.create_study(
            study_name="sweep",  # Hyperband assigns trials to brackets by a hash of it.
            direction="minimize" if definition.minimize else "maximize",
            sampler=self._sampler or self._random,
            pruner=_build(pruner, optuna.pruners.BasePruner, _PRUNERS) if pruner else optuna.pruners.NopPruner(),
        )
        self._distributions = {key: _distribution(each) for key, each in self._space.parameters.items()}
        self._asked: dict[int, optuna.Trial] = {}  # By our number.
        self._decisions: dict[tuple[int, int], bool] = {}  # By number and step.

    def replay(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if not self._sampler or self.propose(trials[: trial.number]) != trial.values:
                if drawn := self._asked.pop(trial.number, None):  # The block was edited, or trials had overlapped.
                    self._study.tell(drawn, state=TrialState.FAIL)
                if trial.values not in self._space:
                    continue
                self._enqueue(trial.number, trial.values)
            if trial.has_ended:
                self.tell(trial)

    def propose(self, trials: Sequence[Trial]) -> Values | None:
        if not self._sampler:
            if values := super().propose(trials):
                self._enqueue(len(trials), values)
            return values
        taken = [trial.values for trial in trials]
        if len(taken) >= self._space.size and sum(values in self._space for values in taken) >= self._space.size:
            return None
        for attempt in itertools.count():
            self._study.sampler = self._sampler if attempt < _MAX_DUPLICATES else self._random
            drawn = self._study.ask(self._distributions)
            self._study.sampler = self._sampler
            values = {
                key: each.values[drawn.params[key]] if isinstance(each, Choices) else round_float(drawn.params[key])
                for key, each in self._space.parameters.items()
            }
            if values not in taken:
                break
            self._study.tell(drawn, state=TrialState.FAIL)
        self._asked[len(trials)] = drawn
        return values

    def should_prune(self, trial: Trial, curve: list[list[Any]]) -> bool:
        """Judges each step once, so a trial that is restarted gets the same answers again."""
        asked = self._asked[trial.number]
        decision = False
        for step, score in curve:
            if (trial.number, step) not in self._decisions:
                asked.report(score, step)
                self._decisions[trial.number, step] = bool(asked.should_prune())
            decision = self._decisions[trial.number, step]
        return decision

    def tell(self, trial: Trial) -> None:
        self.should_prune(trial, trial.curve)
        asked = self._asked.pop(trial.number)
        if trial.state == "completed":
            self._study.tell(asked, trial.metrics[self._metric])
        else:  # A sampler forgets a failed trial, but should learn to avoid what diverges.
            self._study.tell(asked, state=TrialState.PRUNED if trial.has_ended else TrialState.FAIL)

    def _enqueue(self, number: int, values: Values) -> None:
        choices = {key: each for key, each in self._space.parameters.items() if isinstance(each, Choices)}
        self._study.enqueue_trial(values | {key: each.values.index(values[key]) for key, each in choices.items()})
        self._asked[number] = self._study.ask(self._distributions)


def _distribution(parameter: Choices | Range) -> BaseDistribution:
    if isinstance(parameter, Choices):
        return CategoricalDistribution(list(range(parameter.size)))  # Optuna takes no lists or blocks as choices.
    kind: Any = IntDistribution if parameter.is_whole else FloatDistribution
    return kind(parameter.low, parameter.high, log=parameter.log, step=parameter.step)


def _build(node: Node, base: type, choices: Sequence[str]) -> Any:
    """Builds a block whose type is one of `choices` or a user's own class. A `seed` that is not given is 0."""
    entries = _with_module(node, base, choices)
    inner = {key: entries[key] for key in _NESTED if key in entries and not entries[key].is_null}
    built = {key: _build(value, base, choices) for key, value in inner.items()}
    entries |= {key: node.child(key, "null") for key in inner}
    block = checks.check(dataclasses.replace(node, value=entries), base)
    name = block.factory.__name__
    if missing := [module for module in _REQUIREMENTS.get(name, ()) if not importlib.util.find_spec(module)]:
        raise entries["type"].error(f"{name} needs more than Optuna: pip install {' '.join(missing)}")
    if "seed" in annotations.parameters(block.factory)[0]:
        block.arguments.setdefault("seed", 0)
    return block.build(**built)


def _with_module(node: Node, base: type, choices: Sequence[str]) -> dict[str, Node]:
    """Returns a block's keys, with the module in its `type`."""
    entries = {"type": node} if isinstance(node.value, str) else node.entries
    if "type" not in entries:
        raise node.error(f"This block needs the key `type`. {suggest('', choices)}")
    named = entries["type"]
    if named.value == "grid" and "grid" in choices:
        raise node.error("A grid has no options. Write sampler: grid.")
    if named.value in choices:
        module = "optuna.samplers" if choices is _SAMPLERS else "optuna.pruners"
        named = dataclasses.replace(named, value=f"{module}:{named.value}")
    elif not names.is_reference(str(named.value)):
        raise named.error(f"Unknown type {named.value!r}. {suggest(str(named.value), choices)}")
    return entries | {"type": named}
