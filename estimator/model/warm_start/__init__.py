"""Warm start: initialises a new model's variables from a checkpoint, and logs what came from where."""

import functools
import logging
import re
from collections.abc import Callable, Collection, Mapping

import numpy as np

from estimator.errors import ConfigError, listed, unknown_variable
from estimator.model.warm_start.remapping import places_in, read_vocabulary
from estimator.model.warm_start.settings import VocabInfo, WarmStartSettings, chosen_by, named_in, patterns_of
from estimator.run.checkpoints.frozen import Fingerprint
from estimator.run.checkpoints.slices import Slice
from estimator.run.readers.base import CheckpointReader
from monitors.announcing import announce

Places = dict[int, np.ndarray]  # For each axis that has changed, the old index of each new one, or -1.

_log = logging.getLogger(__name__)


class Translation:
    """Maps a checkpoint's tensors to a model's variables by name. Canned models subclass it to match columns.

    Attributes:
        used: The tensors that have been read.
        notes: Lines for the report.
    """

    def __init__(self, source: CheckpointReader) -> None:
        self.source = source
        self.used: set[str] = set()
        self.notes: list[str] = []

    def old_name(self, name: str) -> str | None:
        """Returns the tensor that a variable starts from, unless the user names another."""
        return self.source.find(name) or self._by_own_name.get(name)

    @functools.cached_property
    def _by_own_name(self) -> dict[str, str]:
        """The source may have been saved through `torch.compile`'s or DataParallel's wrapper."""
        return {re.sub(r"(?<![^.])(_orig_mod|module)\.", "", name): name for name in self.source.tensors}

    def carry(self, name: str, old_name: str) -> tuple[np.ndarray, Places]:
        """Returns the saved tensor for the variable `name`, and the remapping of any axes that have changed."""
        return self.read(old_name), {}

    def read(self, old_name: str) -> np.ndarray:
        self.used.add(old_name)
        return self.source.read(old_name)


def initial_values(
    settings: WarmStartSettings,
    translation: Translation,
    built: Mapping[str, np.ndarray],
    takes_any_shape: Callable[[str, np.ndarray], bool] = lambda name, array: False,
    *,
    quiet: bool = False,
    step: int = 0,
) -> dict[str, np.ndarray]:
    """Returns new values for some of the `built` variables, in their shapes and types. `quiet` logs no report."""
    source = translation.source
    values = {}
    loaded = []
    remapped = []
    for name, old_name in _old_names(settings, translation, built).items():
        fresh = built[name]
        if old_name in source.omitted and source.omitted[old_name] == Fingerprint.of(fresh):
            translation.used.add(old_name)
            # The source left it out, and `build` has given the same value.
            old = fresh
            places = Places()
        else:
            old, places = translation.carry(name, old_name)
        if info := (settings.var_name_to_vocab_info or {}).get(name):
            places[info.axis] = _by_vocabulary(name, info, old.shape, fresh.shape)
            fresh = _backup_values(name, info, fresh)
        if not places and old.shape != fresh.shape and takes_any_shape(name, old):
            fresh = old
        _check_compatible(name, fresh, f"{old_name!r} in {source.path}", old, places)
        line = name if old_name == name else f"{name} (from {old_name})"
        if not places:
            # A worker converts only the slice that it takes.
            values[name] = old if isinstance(fresh, Slice) else old.astype(fresh.dtype, copy=False)
            loaded.append(line)
        elif all((indices >= 0).any() for indices in places.values()) or info:
            values[name] = _remapped(old, fresh, places)
            remapped.append(
                f"{line}: {'; '.join(_describe_remapping(old, axis, places[axis]) for axis in sorted(places))}"
            )
        else:
            translation.used.discard(old_name)
    if not values:
        raise ConfigError(
            f"A warm start from {source.path} would load nothing. The model has {listed(built) or 'no variables'}, "
            f"and the source {listed(source.variables()) or 'none'}. Pair them with var_name_to_prev_var_name."
        )
    groups = {
        "Loaded": loaded,
        "Remapped": remapped,
        "Freshly initialised": [name for name in built if name not in values],
        "Unused": [name for name in source.variables() if name not in translation.used],
    }
    lines = [f"Warm start from {source.path}, at step {step} with fresh optimizer slots.", *translation.notes]
    for title, entries in groups.items():
        lines += [f"  {title}: {len(entries)}", *(f"    {entry}" for entry in entries)]
    if not quiet:
        announce(_log, "\n".join(lines))
    return values


def _old_names(settings: WarmStartSettings, translation: Translation, names: Collection[str]) -> dict[str, str]:
    """Returns the source's name for each chosen variable that it has."""
    source = translation.source
    renamed = settings.var_name_to_prev_var_name or {}
    named = named_in(settings)
    for name in named:
        if name not in names:
            raise unknown_variable(name, list(names), "the model that is being warm-started")
    pairs = {}
    for name in chosen_by(settings, names):
        if old_name := source.require(renamed[name]) if name in renamed else translation.old_name(name):
            pairs[name] = old_name
        elif name in named:
            raise unknown_variable(name, list(source.tensors), source.path)
    for pattern in patterns_of(settings):
        if not (matched := [name for name in names if re.match(pattern, name)]):
            raise ConfigError(
                f"The pattern {pattern!r} in vars_to_warm_start matches the start of no variable's name. "
                f"The model has {listed(names) or 'no variables'}."
            )
        if not pairs.keys() & matched:
            raise ConfigError(
                f"The pattern {pattern!r} in vars_to_warm_start matches {listed(matched)}, but {source.path} has only "
                f"{listed(source.variables()) or 'no variables'}. Pair them with var_name_to_prev_var_name."
            )
    return pairs


def _by_vocabulary(name: str, info: VocabInfo, old_shape: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    label = f"The VocabInfo of {name!r}"
    axis = info.axis
    if axis >= min(len(shape), len(old_shape)):
        raise ConfigError(f"{label} has axis={axis}, but the variable has shape {shape} and was saved as {old_shape}.")
    if info.new_vocab_size + info.num_oov_buckets != shape[axis]:
        raise ConfigError(
            f"{label} has new_vocab_size={info.new_vocab_size} and num_oov_buckets={info.num_oov_buckets}, "
            f"which must add up to the {shape[axis]} entries along axis {axis} of its shape {shape}."
        )
    old = read_vocabulary(label, info.old_vocab, info.old_vocab_size)
    if len(old) > old_shape[axis]:
        raise ConfigError(
            f"{label}: {info.old_vocab} has {len(old)} tokens, but the saved variable has only {old_shape[axis]} "
            f"entries along axis {axis}. Give the file that it was trained with, or old_vocab_size."
        )
    places = places_in(old, read_vocabulary(label, info.new_vocab, info.new_vocab_size))
    return np.pad(places, (0, info.num_oov_buckets), constant_values=-1)


def _backup_values(name: str, info: VocabInfo, fresh: np.ndarray) -> np.ndarray:
    if (backup := info.backup_initializer) is None:
        return fresh
    values = np.asarray(backup(fresh.shape) if callable(backup) else backup, fresh.dtype)
    if values.shape not in ((), fresh.shape):
        raise ConfigError(f"The backup_initializer of {name!r} must return shape {fresh.shape}, not {values.shape}.")
    return np.broadcast_to(values, fresh.shape)


def _check_compatible(name: str, fresh: np.ndarray, origin: str, old: np.ndarray, places: Places) -> None:
    if tuple(len(places[axis]) if axis in places else size for axis, size in enumerate(old.shape)) != fresh.shape:
        raise ConfigError(
            f"Variable {name!r} is built with shape {fresh.shape}, but {origin} has shape {old.shape}. "
            "Leave it out of vars_to_warm_start, or if its vocabulary has changed, give it a VocabInfo."
        )
    if old.dtype.kind in "Oc" or (fresh.dtype.kind in "biu" and old.dtype.kind not in "biu"):
        held = "text" if old.dtype.kind == "O" else old.dtype
        raise ConfigError(f"Variable {name!r} is {fresh.dtype}, but {origin} holds {held}. Leave it out.")


def _remapped(old: np.ndarray, fresh: np.ndarray, places: Places) -> np.ndarray:
    # Axes after the last one that changed are copied whole, which is much faster than indexing them.
    indices = [places.get(axis, np.arange(old.shape[axis])) for axis in range(max(places) + 1)]
    result = np.array(fresh)
    result[np.ix_(*(index >= 0 for index in indices))] = old[np.ix_(*(index[index >= 0] for index in indices))]
    return result


def _describe_remapping(old: np.ndarray, axis: int, places: np.ndarray) -> str:
    kept = int(np.count_nonzero(places >= 0))
    unit = "entries" if old.ndim == 1 else {0: "rows", 1: "columns"}.get(axis, f"entries along axis {axis}")
    return f"{kept} {unit} kept, {len(places) - kept} new, {old.shape[axis] - kept} dropped"
