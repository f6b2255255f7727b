"""FarmHash's Fingerprint64, by which TensorFlow puts text into buckets, without compiled code.

The arithmetic is written once, for Python's ints and for arrays of uint64 alike. Strings of similar length are hashed
together as arrays, and a few are hashed one by one, which is faster than starting NumPy's loops. Most features repeat
their values, so recent fingerprints are cached.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

U64 = Any  # An int, or an array of uint64. An int may hold excess high bits, so it is masked before a right shift.
Read = Callable[[int], U64]  # The eight little-endian bytes at an offset, which counts from the end if negative.

_MASK = 2**64 - 1
_K0 = 0xC3A5C85C97CB3127
_K1 = 0xB492B66FBE98F273
_K2 = 0x9AE16A3B2F90404F
_PADDING = bytes(8)  # So that a read may run past the last string.
_BLOCK = 64
_SHORT_LENGTHS = np.array([0, 3, 7, 16, 32])  # Up to each, strings share a formula. Longer ones go by their blocks.
_FEW = 16
# About 15 MB at most.
_CACHED_TOKENS = 1 << 16
_CACHED_LENGTH = 100

_cache: dict[str | int, int] = {}


def fingerprints(tokens: np.ndarray) -> np.ndarray:
    """Returns a uint64 for each str, which counts as UTF-8, or for each whole number, which counts as its digits."""
    items = tokens.tolist()
    hashes = np.fromiter(map(_cache.get, items, itertools.repeat(0)), np.uint64, len(items))
    unknown = np.flatnonzero(hashes == 0)
    if len(unknown):
        items = tokens[unknown].tolist()
        strings = [str(item).encode("utf-8", "surrogateescape") for item in items]
        found = _hash_all(strings)
        hashes[unknown] = found
        if len(_cache) + len(items) > _CACHED_TOKENS:
            _cache.clear()
        if len(items) <= _CACHED_TOKENS and sum(map(len, strings)) <= _CACHED_LENGTH * len(items):
            _cache.update(zip(items, found.tolist(), strict=True))
    return hashes


def _hash_all(strings: list[bytes]) -> np.ndarray:
    if len(strings) < _FEW:
        return np.fromiter(map(_hash_one, strings), np.uint64, len(strings))
    data = b"".join(strings) + _PADDING
    words: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))  # One starts at every byte.
    lengths = np.fromiter(map(len, strings), np.int64, len(strings))
    starts = lengths.cumsum() - lengths
    hashes = np.empty(len(strings), np.uint64)
    formulas = _SHORT_LENGTHS.searchsorted(lengths) + (lengths - 1) // _BLOCK + 1
    for formula in np.flatnonzero(np.bincount(formulas)):
        group = np.flatnonzero(formulas == formula)
        if len(group) < _FEW:
            hashes[group] = np.fromiter((_hash_one(strings[index]) for index in group), np.uint64, len(group))
        else:
            hashes[group] = _hash_together(words, starts[group], lengths[group])
    return hashes


def _hash_one(string: bytes) -> int:
    def read(offset: int) -> int:
        return int.from_bytes(string[offset:][:8] if offset < 0 else string[offset : offset + 8], "little")

    return _hash(read, len(string), len(string))


def _hash_together(words: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> U64:
    ends = starts + lengths
    return _hash(lambda at: words[(ends if at < 0 else starts) + at], lengths.astype(np.uint64), int(lengths[0]))


def _hash(read: Read, length: U64, typical_length: int) -> U64:
    """Hashes strings that all take the formula for `typical_length`."""
    if typical_length == 0:
        return _K2
    if typical_length < 4:
        word = read(0)
        first = word & 255
        middle = word >> (length >> 1 << 3) & 255
        last = word >> (length - 1 << 3) & 255
        return _shift_mix((first + (middle << 8)) * _K2 ^ (length + (last << 2)) * _K0) * _K2 & _MASK
    if typical_length > _BLOCK:
        return _hash_blocks(read, length, (typical_length - 1) // _BLOCK)
    factor = length * 2 + _K2
    if typical_length < 8:
        return _combine(length + ((read(0) & 0xFFFFFFFF) << 3), read(-4) & 0xFFFFFFFF, factor)
    if typical_length <= 16:
        head = read(0) + _K2
        tail = read(-8)
        return _combine(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)

    head = read(0) * (_K1 if typical_length <= 32 else _K2)
    second = read(8)
    tail = read(-8) * factor
    low = _rotate(head + second, 43) + _rotate(tail, 30) + read(-16) * _K2
    outer = _combine(low, head + _rotate(second + _K2, 18) + tail, factor)
    if typical_length <= 32:
        return outer
    third = read(16) * factor
    fourth = read(24)
    tail = (low + read(-32)) * factor
    low = _rotate(third + fourth, 43) + _rotate(tail, 30) + (outer + read(-24)) * factor
    return _combine(low, third + _rotate(fourth + head, 18) + tail, factor)


def _hash_blocks(read: Read, length: U64, blocks: int) -> U64:
    """Mixes each block into seven words of state, and then the last 64 bytes, which may overlap the last block."""
    seed = 81
    zero = length * 0
    x = read(0) + (seed * _K2 & _MASK)
    y = zero + (seed * _K1 + 113 & _MASK)
    z = _shift_mix(y * _K2 + 113) * _K2
    factor = _K1
    weight = 1
    v0 = v1 = w0 = w1 = zero
    for start in (*range(0, blocks * _BLOCK, _BLOCK), -_BLOCK):
        if start < 0:
            factor = ((z & 255) << 1) + _K1
            weight = 9
            w0 = w0 + (length - 1 & 63)
            v0 = v0 + w0
            w0 = w0 + v0
        words = [read(start + offset) for offset in range(0, _BLOCK, 8)]
        x = _rotate(x + y + v0 + words[1], 37) * factor ^ w1 * weight
        y = _rotate(y + v1 + words[6], 42) * factor + v0 * weight + words[5]
        z = _rotate(z + w0, 33) * factor
        v0, v1 = _absorb(words[:4], v1 * factor, x + w0)
        w0, w1 = _absorb(words[4:], z + w1, y + words[2])
        x, z = z, x
    return _combine(_combine(v0, w0, factor) + _shift_mix(y) * _K0 + z, _combine(v1, w1, factor) + x, factor)


def _absorb(words: list[U64], first: U64, second: U64) -> tuple[U64, U64]:
    first = first + words[0]
    total = first + words[1] + words[2]
    return total + words[3] & _MASK, _rotate(second + first + words[3], 21) + _rotate(total, 44) + first & _MASK


def _combine(first: U64, second: U64, factor: U64) -> U64:
    return _shift_mix((second ^ _shift_mix((first ^ second) * factor)) * factor) * factor & _MASK


def _shift_mix(number: U64) -> U64:
    number = number & _MASK
    return number ^ number >> 47


def _rotate(number: U64, bits: int) -> U64:
    number = number & _MASK
    return number >> bits | number << 64 - bits
