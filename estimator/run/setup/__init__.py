"""A run is a pure function of its setup: seed, settings, code and data. Every comparison of two is `Setup.diff`."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from estimator import storage
from estimator.data import sketch
from estimator.data.checksum import checksum_of, is_same
from estimator.redaction import has_secret
from estimator.run.checkpoints.format import Checkpoint, known_fields
from estimator.run.setup import code, files, settings
from estimator.run.setup.bytecode import digest
from estimator.run.setup.changes import (
    DATA,
    ENVIRONMENT,
    FIT,
    INPUT,
    MODEL,
    RUN_CONFIG,
    SEED,
    TYPE,
    UNSET,
    WARM_START,
    Change,
    Effect,
)
from estimator.run.setup.values import is_array

Texts = Mapping[str, str]

_MOST_HISTORY = 100
_MOST_EARLIER_DATA = 10
_LIKE_A_PATH = re.compile(r"[/\\]|\w\.\w+$")
_WITH_CLASSES = ("estimator", "torch")  # The libraries whose objects' arguments are settings.
_WORDED_BY = (
    (code.LAYERS, "torch"),
    (f"{code.VALUE}optimizer", "optax"),
)  # An upgrade may change these.
_NEW_DEFAULTS = {"infer_dates": True, "infer_text": True, "scheduler_interval": "step"}  # What None always means.
_OWNERS = (MODEL, INPUT, FIT, RUN_CONFIG)
_EFFECTS = {
    (INPUT, "num_epochs"): Effect.NONE,
    (INPUT, "set_epoch"): Effect.BITS,
    (INPUT, "num_workers"): Effect.BITS,
    (MODEL, "device"): Effect.BITS,
    (MODEL, "compile"): Effect.BITS,
    (MODEL, "fsdp"): Effect.BITS,
    (MODEL, "save_frozen"): Effect.NONE,
    (RUN_CONFIG, "virtual_workers"): Effect.BITS,
}
_OWNERS_EFFECTS = {MODEL: Effect.WEIGHTS, INPUT: Effect.WEIGHTS, FIT: Effect.NONE}


@dataclasses.dataclass(frozen=True)
class Data:
    """What a training input is known by. See `Cursor` for the members.

    Attributes:
        sample: Some of its rows, as `TableSplit` knows them. It is empty if there is no split, and None if unknown.
        first_batch: Its sketch. It is empty until that batch is read, and None if it would show nothing.
    """

    identity: str | None
    checksum: str | None
    description: str
    sample: Mapping[str, Any] | None = None
    first_batch: Mapping[str, Any] | None = None

    @property
    def rows(self) -> int | None:
        count, dash, _ = (self.identity or "").partition("-")
        return int(count) if dash else None

    def differs_from(self, other: "Data") -> bool:
        """Tells whether the content is known to differ. Not every input has a checksum."""
        if (self.identity is None) != (other.identity is None):  # Only one is a Dataset.
            return True
        if self.checksum and other.checksum:
            return not is_same(self.checksum, other.checksum)
        return not (self.identity or "").startswith(other.identity or "")  # Today's may be only the number of rows.

    def __str__(self) -> str:
        return f"{self.description} (#{(self.checksum or self.identity or 'unknown')[-8:]})"


@dataclasses.dataclass(frozen=True)
class Setup:
    """How a run is set up. A part that is empty is unknown, and so is never a difference.

    Attributes:
        settings: Text by owner and dotted path.
        code: A digest of each of the user's functions and constants, by owner and name.
        contents: A checksum of each file and large array that the model or the input names, by owner and name.
        places: Where this process finds those files, by owner and name. It is not stored.
        source_names: What each warm start's source was last called, by its setting. It counts once that is gone.
        earlier_data: The inputs that the run has gone on from: the first, and the latest few.
        environment: The versions of the libraries, and the numbers of threads and workers.
        defaults: Those that the run began with, where today's differ: what an argument that is left at None means, by
            its name, and other behaviour under names such as "split.keep_copies". `upgrade.py` lists them.
        adjustable: The names or paths of the model's settings that apply to weights as they are, such as a threshold.
        is_partial: Whether `settings` may lack any key, so that a missing one says nothing.
        skip_steps: Those that were skipped, or are still to be.
        guards_updates: Whether a NanLoss has ever had updates withheld if they were not finite.
        history: The changes that the run has gone through, each with the step after which it holds.
    """

    seed: int
    settings: Mapping[str, Texts] = dataclasses.field(default_factory=dict)
    code: Mapping[str, Texts] = dataclasses.field(default_factory=dict)
    data: Data | None = None
    environment: Texts = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    adjustable: tuple[str, ...] = ()
    is_partial: bool = False
    skip_steps: tuple[int, ...] = ()
    guards_updates: bool = False
    history: tuple[tuple[int, Change], ...] = ()
    earlier_data: tuple[Data, ...] = ()
    contents: Mapping[str, Texts] = dataclasses.field(default_factory=dict)
    source_names: Texts = dataclasses.field(default_factory=dict)
    places: Mapping[tuple[str, str], Path] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Setup":
        return cls.from_json(checkpoint.manifest.sections["setup"])

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Setup":
        plain = cls(**known_fields(cls, fields))
        return dataclasses.replace(
            plain,
            data=Data(**fields["data"]) if plain.data else None,
            earlier_data=tuple(Data(**each) for each in fields.get("earlier_data", ())),
            adjustable=tuple(plain.adjustable),
            skip_steps=tuple(plain.skip_steps),
            history=tuple((step, Change(*change)) for step, *change in fields.get("history", ())),
        )

    def to_json(self) -> dict[str, Any]:
        history = [[step, each.owner, each.key, each.old, each.new] for step, each in self.history]
        data = {"data": self.data and vars(self.data), "earlier_data": list(map(vars, self.earlier_data))}
        return {name: value for name, value in vars(self).items() if name != "places"} | data | {"history": history}

    @property
    def model_type(self) -> str | None:
        return self.settings.get(MODEL, {}).get(TYPE)

    @property
    def workers(self) -> int:
        return int(self.environment.get("workers", 1))

    @property
    def virtual_workers(self) -> int | None:
        text = self.settings.get(RUN_CONFIG, {}).get("virtual_workers", "None")
        return None if text == "None" else int(text)

    def with_contents(self, owner: str, values: Iterable[tuple[str, Any]]) -> "Setup":
        """Adds the checksums of those of the named values that are arrays or local files."""
        found = dict(self.contents.get(owner, {}))
        places = dict(self.places)
        for name, value in values:
            if has_secret(name, value):  # It may name a file of credentials.
                continue
            if is_array(value):
                found[name] = f"an array (#{checksum_of([value])[-8:]})"
            elif isinstance(value, str | PurePath) and _LIKE_A_PATH.search(str(value)) and not storage.is_url(value):
                for key, path in files.inputs_at(name, value):
                    if content := files.content_of(path):
                        found[key] = content
                        places[owner, key] = path
        return dataclasses.replace(self, contents={**self.contents, owner: found}, places=places)

    def without_outputs(self) -> "Setup":
        """Forgets the files that have been written since this was made, as a log is."""
        contents = {owner: dict(texts) for owner, texts in self.contents.items()}
        for (owner, name), path in self.places.items():
            if name in contents[owner] and contents[owner][name] != files.content_of(path):
                del contents[owner][name]
        return dataclasses.replace(self, contents=contents)

    def deciding(self, owner: str) -> dict[str, str]:
        """Returns those of an owner's settings that decide the weights."""
        texts = self.settings.get(owner, {})
        return {key: text for key, text in texts.items() if _effect_of(owner, key, self.adjustable) is Effect.WEIGHTS}

    def as_phase(self) -> str:
        """Returns what a later `fit` recognises this one by, in a script that trains in several phases."""
        deciding = [sorted(self.deciding(owner).items()) for owner in (MODEL, INPUT)]
        named = sorted(each for texts in self.code.values() for each in texts.items())
        digests = [(name, text.rpartition("/")[2]) for name, text in named]
        epochs = self.settings.get(INPUT, {}).get("num_epochs") or self.settings.get(FIT, {}).get("num_epochs")
        return digest(repr([self.seed, deciding, digests, self.data and self.data.checksum, epochs]))

    def as_call(self) -> str:
        """Returns the phase with its `max_steps`, by which a program that is run again is known to repeat a `fit`."""
        return digest(repr([self.as_phase(), self.settings.get(FIT, {}).get("max_steps")]))

    def flat_settings(self) -> dict[str, str]:
        """Returns the seed and all settings by dotted name, such as "model.optimizer.learning_rate"."""
        return {f"{RUN_CONFIG}.{SEED}": str(self.seed)} | {
            f"{owner}.{key.replace(TYPE, 'type')}": text
            for owner, texts in self.settings.items()
            for key, text in texts.items()
        }

    def after(self, saved: "Setup", changes: Iterable[tuple[int, Change]]) -> "Setup":
        """Returns this setup as the successor of `saved`, whose history it goes on with."""
        history = dict.fromkeys([*saved.history, *changes])
        earlier = list(saved.earlier_data)
        if saved.data and self.data and saved.data.differs_from(self.data):
            earlier.append(saved.data)
        del earlier[1:-_MOST_EARLIER_DATA]
        contents = {  # A file that the run began without is one that it writes.
            owner: {name: now.get(name, old) for name, old in saved.contents.get(owner, now).items()}
            for owner, now in self.contents.items()
        }
        return dataclasses.replace(
            self,
            contents=contents,
            earlier_data=tuple(earlier),
            defaults=saved.defaults,
            guards_updates=self.guards_updates or saved.guards_updates,
            history=tuple(history)[-_MOST_HISTORY:],
        )

    def diff(self, now: "Setup") -> list[Change]:
        """Returns how `now` differs from this setup."""
        changes = list(self._diff_settings(now))
        changes += [each for each in self._diff_code(now) if not _follows_from(each, changes)]
        changes += self._diff_environment(now)
        contents = list(self._pair_contents(now))
        known = {each.key for each in contents}  # Their content counts, and not what a file is called.
        changes = [each for each in changes if each.key.removeprefix(code.VALUE) not in known]
        changes += [each for each in contents if each.old != each.new]
        if self.data and now.data and self.data.differs_from(now.data):
            changes.insert(0, Change(DATA, "content", str(self.data), str(now.data), Effect.WEIGHTS))
        elif self.data and now.data and sketch.differ(self.data.first_batch, now.data.first_batch):
            old, new = (f"first batch #{digest(repr(each.first_batch))[:8]}" for each in (self.data, now.data))
            changes.insert(0, Change(DATA, "first batch", old, new, Effect.WEIGHTS))
        if self.seed != now.seed:
            changes.insert(0, Change(RUN_CONFIG, SEED, str(self.seed), str(now.seed), Effect.WEIGHTS))
        return changes

    def _diff_settings(self, now: "Setup") -> Iterator[Change]:
        before = _with_monitors_renamed(self.settings, now.settings)
        knows_monitors = FIT in before and FIT in now.settings and not self._is_upgraded("estimator", now)
        for owner in {**now.settings, **before}:
            if owner in before and owner in now.settings:
                for key, old, new in self._diff_owner(owner, before[owner], now):
                    yield Change(owner, key, old, new, _effect_of(owner, key, self.adjustable + now.adjustable))
            elif owner not in _OWNERS and knows_monitors:
                old, new = (owner, UNSET) if owner in before else (UNSET, owner)
                yield Change(owner, "", old, new)

    def _diff_owner(self, owner: str, before: Texts, now: "Setup") -> list[tuple[str, str, str]]:
        """Returns an owner's changed settings, less those that only follow from another change."""
        after = now.settings[owner]
        if owner == MODEL:
            before, after = settings.with_defaults(before, after, {**_NEW_DEFAULTS, **self.defaults})
            if not any(WARM_START in key for key in after):  # Only `fit` looks at its source.
                before = {key: text for key, text in before.items() if WARM_START not in key}
        found = settings.compare(before, after)
        keys = {key for key, _, _ in found}
        if self.is_partial or TYPE in keys:
            found = [each for each in found if UNSET not in each]
        if owner == INPUT:  # A Dataset and a DataLoader have different options.
            found = [each for each in found if each[0].partition(".")[0] in before.keys() & after.keys()]
        if any(self._is_upgraded(library, now) for library in _WITH_CLASSES):  # They may have gained or lost arguments.
            found = [each for each in found if UNSET not in each or settings.is_entry(each[0], before, after)]
        if self._is_upgraded("optax", now):  # Its closures may be others.
            found = [each for each in found if each[0] != "optimizer" and UNSET not in each]
        if {"save_checkpoints_secs", "save_checkpoints_steps"} <= keys:  # Setting one clears the other.
            found = [each for each in found if not (each[0].startswith("save_checkpoints") and each[2] == "None")]
        if owner == FIT and all("num_epochs" in each.settings.get(INPUT, ()) for each in (self, now)):
            found = [each for each in found if each[0] != "num_epochs"]  # A Dataset counts them in its own.
        return found

    def _diff_code(self, now: "Setup") -> Iterator[Change]:
        """Which names are found can depend on what has been imported, so only those on both sides count."""
        for owner, digests in now.code.items():
            before = self.code.get(owner, {})
            if before.get(code.INTERPRETER) == digests.get(code.INTERPRETER):  # Another compiles a source otherwise.
                for name, new in digests.items():
                    is_reworded = any(name.startswith(key) and self._is_upgraded(by, now) for key, by in _WORDED_BY)
                    if not (is_same(before.get(name, new), new) or is_reworded):
                        yield Change(owner, name, before[name], new, Effect.WEIGHTS)

    def _pair_contents(self, now: "Setup") -> Iterator[Change]:
        """Yields those that both sides know, whether or not they differ."""
        for owner, contents in now.contents.items():
            for name, old in self.contents.get(owner, {}).items():
                if name in contents:
                    yield Change(owner, name, old, contents[name], _effect_of(owner, name, now.adjustable))

    def _diff_environment(self, now: "Setup") -> Iterator[Change]:
        changed = [key for key, new in now.environment.items() if self.environment.get(key, new) != new]
        if "workers" in changed:  # Virtual workers hide their number, and else it explains that of the threads.
            explained = "workers" if self.virtual_workers or now.virtual_workers else "threads"
            changed = [key for key in changed if key != explained]
        for key in changed:
            yield Change(ENVIRONMENT, key, self.environment[key], now.environment[key], Effect.BITS)

    def _is_upgraded(self, library: str, now: "Setup") -> bool:
        return self.environment.get(library) != now.environment.get(library)


def _follows_from(change: Change, changes: Iterable[Change]) -> bool:
    """Tells a changed value inside an object, such as an optimizer, of which a changed setting says it better."""
    objects = (each.key.rpartition(".")[0] or each.key for each in changes if each.effect is Effect.WEIGHTS)
    return change.key.startswith(tuple(f"{code.VALUE}{name}." for name in objects))


def _effect_of(owner: str, key: str, adjustable: tuple[str, ...]) -> Effect:
    names = key.split(".")
    if owner == MODEL and not set(adjustable).isdisjoint([*names, *itertools.accumulate(names, "{}.{}".format)]):
        return Effect.NONE
    return _EFFECTS.get((owner, key)) or _OWNERS_EFFECTS.get(owner, Effect.COURSE)


def _with_monitors_renamed(before: Mapping[str, Texts], now: Mapping[str, Texts]) -> dict[str, Texts]:
    """A monitor's key says what it measures. One that measures something else now is changed, and not replaced."""
    renamed = dict(before)
    for new in (key for key in now if key not in before):
        gone = (key for key in renamed if key not in now and key.partition("(")[0] == new.partition("(")[0])
        old = next(gone, None)
        if old and settings.compare(before[old], now[new]):
            renamed[new] = renamed.pop(old)
    return renamed
