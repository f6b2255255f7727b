"""A vectorized parser of the Example wire format: each NumPy operation takes the same step in thousands of records.

Every layer of an Example is a field of the form (tag, length, content), and writers all nest them in the same way:

    features { entry { key  feature { list { values } } }  entry { ... }  ... }

Only that form is understood here. Anything else, valid or not, is marked unusual and left to the protobuf library.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from estimator.data.tfrecord.records import PADDING, Records, at_any_byte, hash_rows

MIN_RECORDS = 16  # One vectorized step costs about as much as protobuf takes for this many records.
_FIELD_1 = 0x0A
_FIELD_2 = 0x12
_FIELD_3 = 0x1A
_LIST_TAGS = {"string": _FIELD_1, "float32": _FIELD_2, "int64": _FIELD_3}
_LENGTH_BYTES = 4
_VARINT_BYTES = 10
_TOP_BITS = np.uint64(0x8080808080808080)
_CONTINUATIONS = np.array([int.from_bytes(b"\x80" * (size - 1), "little") for size in range(9)], np.uint64)


class FeatureValues(NamedTuple):
    """One feature of many records."""

    values: np.ndarray  # Those of all records, end to end.
    counts: np.ndarray
    present: np.ndarray  # Whether the record has a list, even an empty one.


class Names:
    """Finds keys among the wanted names."""

    def __init__(self, names: Sequence[str]) -> None:
        encoded = Records.of([name.encode() for name in names])
        self._lengths = encoded.ends - encoded.starts
        self._width = min(int(self._lengths.max()) // 8 + 1, PADDING // 8)  # With room to tell a longer key apart.
        self._words = encoded.words(self._width)
        self._order = np.argsort(hash_rows(self._words))
        self._hashes = hash_rows(self._words[self._order])

    def __len__(self) -> int:
        return len(self._lengths)

    def find(self, keys: Records) -> tuple[np.ndarray, np.ndarray]:
        """Returns each key's index among the names, or -1, and a mask of possible hash collisions."""
        words = keys.words(self._width)
        lengths = keys.ends - keys.starts
        if (lengths == lengths[0]).all() and (words[1:] == words[:-1]).all():  # As a rule, so one look-up does for all.
            words = words[:1]
            lengths = lengths[:1]
        hashes = hash_rows(words)
        places = np.searchsorted(self._hashes[:-1], hashes)
        numbers = self._order[places]
        found = self._hashes[places] == hashes
        unsure = (self._lengths[numbers] != lengths) | (lengths > PADDING)
        for ours, theirs in zip(self._words.T, words.T, strict=True):
            unsure |= ours[numbers] != theirs
        return np.where(found, numbers, -1), found & unsure


def locate(examples: Records, names: Names) -> tuple[list[Records], np.ndarray]:
    """Returns each name's Feature message in every Example (empty where it is absent), and the unusual Examples."""
    entries, unusual = _only_field(examples, _FIELD_1)
    starts, ends = np.zeros((2, len(names) + 1, len(examples)), np.int64)  # Other names go to the spare row, -1.
    for rows, entry in _repeated_field(entries, unusual):
        key, bad_key = _first_field(entry, _FIELD_1)
        feature, bad_feature = _only_field(Records(entry.data, key.ends, entry.ends), _FIELD_2)
        numbers, unsure = names.find(key)
        unusual[rows[bad_key | bad_feature | unsure]] = True
        cells = numbers * len(examples) + rows
        # Of repeated keys, the last wins.
        starts.ravel()[cells] = feature.starts
        ends.ravel()[cells] = feature.ends
    return [Records(examples.data, *span) for span in zip(starts[:-1], ends[:-1], strict=True)], unusual


def decode(features: Records, dtype: str) -> tuple[FeatureValues, np.ndarray]:
    """Returns the values of Feature messages, and a mask of the unusual ones, whose values are garbage."""
    lists, unusual = _only_field(features, _LIST_TAGS[dtype])
    values, counts = {"string": _strings, "float32": _floats, "int64": _integers}[dtype](lists, unusual)
    return FeatureValues(values, counts, features.ends > features.starts), unusual


def _strings(lists: Records, unusual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    strings, bad = _only_field(lists, _FIELD_1)
    if not bad.any():  # No list has a second string.
        has_one = lists.ends > lists.starts
        return (strings if has_one.all() else strings[has_one]).to_array(), has_one.astype(np.int64)

    steps = list(_repeated_field(lists, unusual))
    counts = np.zeros(len(lists), np.int64)
    for step, (rows, _) in enumerate(steps):
        counts[rows] = step + 1
    firsts = np.cumsum(counts) - counts
    starts, ends = np.empty((2, counts.sum()), np.int64)
    for step, (rows, strings) in enumerate(steps):
        places = firsts[rows] + step
        starts[places] = strings.starts
        ends[places] = strings.ends
    return Records(lists.data, starts, ends).to_array(), counts


def _floats(lists: Records, unusual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    packed, bad = _only_field(lists, _FIELD_1)
    sizes = packed.ends - packed.starts
    unusual |= bad | (sizes & 3 != 0)
    return _gather(packed, sizes >> 2, np.dtype("<f4")), sizes >> 2


def _integers(lists: Records, unusual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A varint holds seven bits a byte, lowest first. The top bit is set in every byte but its last."""
    packed, bad = _only_field(lists, _FIELD_1)
    sizes = packed.ends - packed.starts
    unusual |= bad | ((lists.data[packed.ends - 1] >= 0x80) & (sizes > 0))
    sizes[unusual] = 0
    if (longest := int(sizes.max())) <= 8:
        words = packed.words(1)[:, 0]
        if ((words & _TOP_BITS) == _CONTINUATIONS.take(sizes)).all():  # Each list is at most one number, in one word.
            words = words[sizes > 0].view(np.int64)
            return sum((words >> k & 0x7F << 7 * k for k in range(1, longest)), words & 0x7F), np.minimum(sizes, 1)

    digits = _gather(packed, sizes, np.dtype(np.uint8))
    firsts = np.flatnonzero(np.append(True, digits < 0x80))  # One more than there are values.
    row_ends = np.searchsorted(firsts, np.cumsum(sizes))
    firsts = firsts[:-1]
    byte = digits.take(firsts)
    values = (byte & 0x7F).astype(np.int64)
    for place in range(1, _VARINT_BYTES):
        continues = byte >= 0x80
        if not continues.any():
            break
        byte = digits[place:].take(firsts, mode="clip") * continues
        values |= np.left_shift(byte & 0x7F, 7 * place, dtype=np.int64)
    else:  # The tenth byte has room for one bit.
        unusual[np.searchsorted(row_ends, np.flatnonzero(byte > 1), "right")] = True
    return values, np.diff(row_ends, prepend=0)


def _gather(packed: Records, counts: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Joins the first `counts[i]` items of every record."""
    sizes = counts * dtype.itemsize
    total = sizes.sum()
    longest = int(sizes.max())
    if longest and total == longest * np.count_nonzero(sizes):  # Lists of one length are copied whole.
        return at_any_byte(packed.data, f"V{longest}")[packed.starts[sizes > 0]].view(dtype)

    # NumPy copies blocks of one width at a time. Two that overlap cover any list that is up to twice as long.
    joined = np.empty(total, np.uint8)
    places = np.cumsum(sizes) - sizes
    for power in range(longest.bit_length()):
        rows = np.flatnonzero(sizes >> power == 1)
        if len(rows):
            width = 1 << power
            source = at_any_byte(packed.data, f"V{width}")
            target = at_any_byte(joined, f"V{width}")
            for offset in (0, sizes[rows] - width):
                target[places[rows] + offset] = source[packed.starts[rows] + offset]
    return joined.view(dtype)


def _first_field(messages: Records, tag: int) -> tuple[Records, np.ndarray]:
    """Returns the content of each message's first field, and a mask of those with a wrong tag or length."""
    data = messages.data
    starts = messages.starts + 2
    bad = data.take(messages.starts) != tag
    byte = data[1:].take(messages.starts)
    ends = starts + byte
    if byte.max() >= 0x80:
        lengths = (byte & 0x7F).astype(np.int64)
        for place in range(1, _LENGTH_BYTES):
            continues = byte >= 0x80
            if not continues.any():
                break
            byte = data.take(starts) * continues
            lengths |= (byte & 0x7F).astype(np.int64) << 7 * place
            starts += continues
        bad |= byte >= 0x80
        ends = starts + lengths
    bad |= ends > messages.ends
    if bad.any():
        starts = np.where(bad, messages.ends, starts)
        ends = np.where(bad, messages.ends, ends)
    return Records(data, starts, ends), bad


def _only_field(messages: Records, tag: int) -> tuple[Records, np.ndarray]:
    """Like `_first_field`, for messages that hold that field alone, or nothing."""
    content, bad = _first_field(messages, tag)
    bad |= content.ends != messages.ends
    return content, bad & (messages.starts < messages.ends) if bad.any() else bad


def _repeated_field(messages: Records, unusual: np.ndarray) -> Iterator[tuple[np.ndarray, Records]]:
    """Yields the rows that have a first item and those items, then the same for the second, and so on.

    The last few rows are marked unusual, so that one very long list does not cost a step for each item.
    """
    rows = np.arange(len(messages))
    while True:
        has_more = messages.starts < messages.ends
        if not has_more.all():
            kept = np.flatnonzero(has_more)
            rows = rows[kept]
            messages = messages[kept]
        if len(rows) < MIN_RECORDS:
            unusual[rows] = True
            return
        items, bad = _first_field(messages, _FIELD_1)
        unusual[rows[bad]] = True
        yield rows, items
        messages = Records(messages.data, items.ends, messages.ends)
