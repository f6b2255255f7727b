"""The columns that turn text and whole numbers into ids. Their hashes and crosses equal TensorFlow's."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from estimator import storage
from estimator.data.batches import ragged_indices
from estimator.data.cells import plain_code
from estimator.data.containers import is_missing
from estimator.errors import ConfigError, DataError, is_count, listed
from estimator.storage import PathArg
from estimator.tabular.columns.base import CategoricalColumn, FeatureColumn, is_list
from estimator.tabular.columns.hashing import fingerprints
from estimator.tabular.columns.values import Ragged, Values, is_text

TokenType = Literal["string", "int64"]

_DEFAULT_HASH_KEY = 0xDECAFCAFFE
_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)
_SHIFT = np.uint64(47)
_LEGACY_TERM = np.uint64(0x9E3779B97F4A7800)


@dataclass(frozen=True)
class VocabularyColumn(FeatureColumn, CategoricalColumn):
    """A value's index in a list of words or of whole numbers.

    A code is found with or without its leading zeros. Any other value is hashed into `num_oov_buckets` further ids, or
    else gets the id `default_value`; -1 is no id. A Series' `unique()` serves as the list, without its missing value.
    """

    kind = "vocabulary"

    vocabulary_list: Sequence[int | str]
    _: KW_ONLY
    default_value: int = -1
    num_oov_buckets: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        tokens = self.vocabulary_list
        self._require(is_list(tokens) or hasattr(tokens, "to_numpy"), "vocabulary_list", "a list")
        tokens = _entries(tokens.to_pylist() if hasattr(tokens, "to_pylist") else list(tokens))
        self._require(tokens and set(map(type, tokens)) <= {str, int}, "vocabulary_list", "words or whole numbers")
        # Beside words, as in YAML's [1, 2, many], a number is a word too.
        self._set(vocabulary_list=tuple(map(str, tokens) if str in map(type, tokens) else tokens))
        if len(self._ids) < len(tokens):
            repeated = Counter(self.vocabulary_list).most_common(1)[0][0]
            raise ConfigError(f"The vocabulary of {self.key!r} holds {repeated!r} more than once. Keep one.")
        self._require_count("num_oov_buckets", 0)
        self._require_count("default_value", -1)
        self._require(self.default_value < len(tokens), "default_value", f"-1 or an id below {len(tokens)}")
        self._require(self.default_value < 0 or not self.num_oov_buckets, "default_value", "-1 with num_oov_buckets")

    @functools.cached_property
    def _ids(self) -> dict[int | str, int]:
        return {token: index for index, token in enumerate(self.vocabulary_list)}

    @property
    def size(self) -> int:
        return len(self.vocabulary_list) + self.num_oov_buckets

    def ids(self, values: Values) -> Ragged:
        cells = values[self.key]
        is_words = isinstance(self.vocabulary_list[0], str) and "" not in self._ids
        if not (is_words and isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "OU"):
            return self._look_up(values)
        try:  # Most cells of a table are entries just as they stand, and need no cleaning.
            ids = np.fromiter(map(self._ids.get, cells.tolist(), itertools.repeat(-1)), np.int64, len(cells))
        except TypeError:  # A list among the words, which that way reports.
            return self._look_up(values)
        is_present = ids >= 0
        others = np.flatnonzero(~is_present)
        if len(others):
            rows, found = self._look_up(Values({self.key: cells[others, None]}, len(others)))
            ids[others[rows]] = found
            is_present[others[rows]] = True
        return Ragged(np.arange(len(cells)), ids).where(is_present)

    def id_of_cell(self, cells: Mapping[str, Any]) -> int | None:
        cell: Any = cells.get(self.key)
        return self._ids.get(cell) if type(cell) in (str, int) and cell not in ("", -1) else None

    def _look_up(self, values: Values) -> Ragged:
        is_words = isinstance(self.vocabulary_list[0], str)
        rows, tokens = values.tokens(self.key, text=is_words)
        cells = tokens.tolist()
        known = self._ids
        if is_words:
            is_spelled = is_text(values[self.key])
            known = {cell: self._id_of(cell, is_spelled=is_spelled) for cell in set(cells)}
        ids = np.fromiter(map(known.get, cells, itertools.repeat(self.default_value)), np.int64, len(cells))
        if self.num_oov_buckets and (unknown := ids < 0).any():
            ids[unknown] = len(self._ids) + _bucket(fingerprints(tokens[unknown]), self.num_oov_buckets)
        return Ragged(rows, ids)

    def _id_of(self, word: str, *, is_spelled: bool) -> int:
        """Finds a word under any of its spellings. A number has lost its own, so it cannot tell 01 from 1."""
        if is_spelled and word in self._ids:
            return self._ids[word]
        entries = self._spellings.get(plain_code(word), [])
        if len(entries) > 1:
            raise DataError(
                f"Feature {self.key!r} holds {word!r}, which could be any of {listed(entries)} in its vocabulary. "
                "Give the feature as text, spelled as there."
            )
        return self._ids[entries[0]] if entries else self.default_value

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for entry in map(str, self.vocabulary_list):
            spellings.setdefault(plain_code(entry), []).append(entry)
        return spellings

    def labels(self) -> Sequence[Hashable]:
        others = [("oov", bucket, self.num_oov_buckets) for bucket in range(self.num_oov_buckets)]
        return [*self.vocabulary_list, *others]


class VocabularyFileColumn(VocabularyColumn):
    """A vocabulary with one entry a line, of which the first `vocabulary_size` count.

    The file is read at once, and checkpoints hold its entries rather than its path.
    """

    def __init__(
        self,
        key: str,
        vocabulary_file: PathArg,
        vocabulary_size: int | None = None,
        num_oov_buckets: int = 0,
        default_value: int | None = None,
        dtype: TokenType = "string",
    ) -> None:
        path = storage.resolve(vocabulary_file)
        if dtype not in ("string", "int64"):
            raise ConfigError(f"A vocabulary's dtype must be 'string' or 'int64', not {dtype!r}.", argument="dtype")
        try:
            lines = path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
            if "" in lines[:vocabulary_size]:
                raise ValueError(f"line {lines.index('') + 1} is blank")
            tokens = [int(line) if dtype == "int64" else line for line in lines[:vocabulary_size]]
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"vocabulary_file {path} must be UTF-8 text with one entry a line: {error}.", argument="vocabulary_file"
            ) from None
        if vocabulary_size is not None and not (is_count(vocabulary_size) and vocabulary_size <= len(lines)):
            raise ConfigError(
                f"vocabulary_size is {vocabulary_size!r}, but {path} has {len(lines)} lines.",
                argument="vocabulary_size",
            )
        default_value = -1 if default_value is None else default_value
        super().__init__(key, tokens, default_value=default_value, num_oov_buckets=num_oov_buckets)


@dataclass(frozen=True)
class HashedColumn(FeatureColumn, CategoricalColumn):
    """A value's hash, for features with too many values to list. With `dtype="int64"`, -1 is a missing value."""

    kind = "hashed"

    hash_bucket_size: int
    dtype: TokenType = "string"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("hash_bucket_size")
        self._require(self.dtype in ("string", "int64"), "dtype", "'string' or 'int64'")

    @property
    def size(self) -> int:
        return self.hash_bucket_size

    def ids(self, values: Values) -> Ragged:
        rows, tokens = values.tokens(self.key, text=self.dtype == "string")
        return Ragged(rows, _bucket(fingerprints(tokens), self.size))


@dataclass(frozen=True)
class IdentityColumn(FeatureColumn, CategoricalColumn):
    """Values that are ids already. One outside 0 to `num_buckets - 1` becomes `default_value`, or is an error."""

    kind = "identity"

    num_buckets: int
    default_value: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_count("num_buckets")
        if self.default_value is not None:
            self._require_count("default_value", 0)
            self._require(self.default_value < self.size, "default_value", f"an id below {self.size}")

    @property
    def size(self) -> int:
        return self.num_buckets

    def labels(self) -> Sequence[Hashable]:
        return range(self.size)

    def ids(self, values: Values) -> Ragged:
        rows, ids = values.tokens(self.key, text=False)
        outside = (ids < 0) | (ids >= self.size)
        if outside.any():
            if self.default_value is None:
                raise DataError(
                    f"Feature {self.key!r} holds {ids[outside][0]}, but its ids run from 0 to {self.size - 1}. "
                    "Raise num_buckets, or give a default_value."
                )
            ids = np.where(outside, self.default_value, ids)
        return Ragged(rows, ids)


@dataclass(frozen=True)
class CrossedColumn(CategoricalColumn):
    """A hash of each combination of values. `keys` are names of features, and categorical columns that do not hash.

    `hash_key="legacy"` is the weaker hash that `tf.contrib.layers` used by default, for weights that were trained so.
    """

    kind = "crossed"

    keys: Sequence[str | CategoricalColumn]
    hash_bucket_size: int
    hash_key: int | Literal["legacy"] | None = None

    def __post_init__(self) -> None:
        is_keys = is_list(self.keys) and all(isinstance(key, str | CategoricalColumn) for key in self.keys)
        self._require(is_keys and len(self.keys) > 1, "keys", "two or more names or categorical columns")
        self._set(keys=tuple(self.keys))
        if hashed := [key.key for key in self.keys if isinstance(key, HashedColumn)]:
            raise ConfigError(f"Crossing a hashed column only adds collisions. Put the name {hashed[0]!r} in keys.")
        self._require_count("hash_bucket_size")
        if self.hash_key not in (None, "legacy"):
            self._require_count("hash_key", 0)
            self._require(int(self.hash_key) < 2**64, "hash_key", "below 2**64")

    @property
    def name(self) -> str:
        return "_X_".join(sorted(leaf if isinstance(leaf, str) else leaf.name for leaf in self.leaves()))

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(key for leaf in self.leaves() for key in ([leaf] if isinstance(leaf, str) else leaf.features))

    @property
    def size(self) -> int:
        return self.hash_bucket_size

    def ids(self, values: Values) -> Ragged:
        is_legacy = self.hash_key == "legacy"
        fold = _legacy_fold if is_legacy else _fold
        key = None if is_legacy else self.hash_key
        rows = np.arange(values.size)
        hashes = np.full(values.size, key or _DEFAULT_HASH_KEY, np.uint64)
        # TensorFlow folds in dense features last, whatever the order of the keys.
        for leaf in sorted(self.leaves(), key=lambda key: isinstance(key, str) and isinstance(values[key], np.ndarray)):
            if isinstance(leaf, str):
                owners, tokens = values.tokens(leaf, text=leaf in values.text_keys, keep_missing=True)
            else:
                owners, tokens = leaf.ids(values)
            codes = fingerprints(tokens) if tokens.dtype == object else tokens.astype(np.uint64)
            if len(owners) == values.size and (owners[1:] > owners[:-1]).all():  # One value for each example.
                hashes = fold(hashes, codes[rows])
            else:  # Pairs each combination so far with each of its example's values.
                counts = np.bincount(owners, minlength=values.size)
                earlier, offsets = ragged_indices(counts[rows]).T
                rows = rows[earlier]
                hashes = fold(hashes[earlier], codes[(counts.cumsum() - counts)[rows] + offsets])
        return Ragged(rows, _bucket(hashes, self.size))

    def leaves(self) -> Iterator[str | CategoricalColumn]:
        for key in self.keys:
            yield from key.leaves() if isinstance(key, CrossedColumn) else [key]


def _entries(items: list[Any]) -> list[Any]:
    """Returns a vocabulary without the NaN or None of a column's `unique()`, beside which whole numbers are floats."""

    def entry(item: Any) -> Any:
        item = item.item() if isinstance(item, np.generic) else item
        if isinstance(item, float) and item.is_integer():
            return int(item)
        return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item

    return [entry(item) for item in items if isinstance(item, str | bytes) or not is_missing(item)]


def _bucket(hashes: np.ndarray, size: int) -> np.ndarray:
    return (hashes % np.uint64(size)).astype(np.int64)


def _fold(hashes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """TensorFlow's FingerprintCat64."""
    return _mix(_mix(hashes ^ _MULTIPLIER ^ (_mix(codes) * _MULTIPLIER)))


def _legacy_fold(hashes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The HashCombine of tf.contrib.layers, whose shifts are signed."""
    signed = hashes.view(np.int64)
    return hashes ^ (codes + _LEGACY_TERM + ((signed << 10) + (signed >> 4)).view(np.uint64))


def _mix(numbers: np.ndarray) -> np.ndarray:
    product = numbers * _MULTIPLIER
    return product ^ (product >> _SHIFT)
