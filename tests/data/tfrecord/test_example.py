"""parse_example beside the protobuf library, which reads the same bytes by TensorFlow's own schema."""

import contextlib
import functools
import os
import random
import struct

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator import FixedLenFeature, TextLineReader, TFRecordReader, TFRecordWriter, VarLenFeature, parse_example
from estimator import read_batch_examples as read_examples
from estimator.data import encode_example
from estimator.errors import ConfigError, DataError

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 500))
SCHEMA = """
name: "reference.proto"  syntax: "proto3"
message_type { name: "Example"  field { name: "features" number: 1 type_name: "Features" } }
message_type {
  name: "Features"  field { name: "feature" number: 1 type_name: "FeatureEntry" label: LABEL_REPEATED }
  nested_type {
    name: "FeatureEntry"  options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }  field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type {
  name: "Feature"  oneof_decl { name: "kind" }
  field { name: "string" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float32" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type_name: "Ints" oneof_index: 0 }
}
message_type { name: "Bytes"  field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats"  field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Ints"  field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""
POOL = descriptor_pool.DescriptorPool()
POOL.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(POOL.FindMessageTypeByName("Example"))

TYPES = {"a": "int64", "a\0": "float32", "": "string", "größe/8": "int64", "x" * 130: "string", "x" * 131: "float32"}
VALUES = {
    "int64": st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**56) | st.integers(0, 300),
    "float32": st.floats(width=32),
    "string": st.binary(max_size=12) | st.sampled_from([b"a\0", b"b" * 48, b"c" * 49, b"d" * 20_000]),
}


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


@st.composite
def examples(draw, most_values, odd):
    """Draws a valid Example: keys in any order and repeated, and if `odd`, in encodings that writers seldom use."""
    entries = []
    for name in draw(st.lists(st.sampled_from(list(TYPES)), max_size=6)):
        dtype, style = TYPES[name], draw(st.integers(0, 9 if odd else 4))
        values = draw(st.lists(VALUES[dtype], max_size=most_values))
        if dtype == "string":
            number, content = 1, b"".join(field(1, value) for value in values)
        else:
            number, tag, pack = (3, b"\x08", varint) if dtype == "int64" else (2, b"\x0d", struct.Struct("<f").pack)
            items = list(map(pack, values))
            content = b"".join(tag + item for item in items) if style == 5 else field(1, b"".join(items))
        content = {1: b"", 6: content * 2, 7: content + b"\x78\x01"}.get(style, content)
        parts = [field(1, name.encode()), field(2, b"" if style == 2 else field(number, content))]
        entries.append(field(1, b"".join(parts[::-1] if style == 8 else parts)))
    cut = draw(st.integers(0, len(entries))) if odd else 0
    return b"".join(field(1, b"".join(part)) for part in (entries[:cut], entries[cut:]) if part)


def assert_same_as_protobuf(records, types):
    result = parse_example(records, {name: VarLenFeature(dtype) for name, dtype in types.items()})
    maps = [Example.FromString(record).features.feature for record in records]
    for name, dtype in types.items():
        lists = [list(getattr(features[name], dtype).value) for features in maps]
        assert result[name].indices.tolist() == [[i, j] for i, row in enumerate(lists) for j in range(len(row))]
        np.testing.assert_equal(result[name].values.tolist(), [value for row in lists for value in row])


@pytest.mark.parametrize(("most_values", "odd"), [(1, False), (4, False), (4, True)])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_valid_example_parses_as_protobuf_reads_it(most_values, odd, data):
    records = data.draw(st.lists(examples(most_values, odd), min_size=1, max_size=4))
    names = data.draw(st.sets(st.sampled_from(list(TYPES)), min_size=1))

    assert_same_as_protobuf(records * data.draw(st.sampled_from([1, 17])), {name: TYPES[name] for name in names})


@pytest.mark.parametrize("share_of_rare", [0, 0.2, 1])
def test_many_lists_of_every_length_parse_as_protobuf_reads_them(share_of_rare):
    rng = random.Random(0)
    common = [b"", b"\0", b"a", b"a\0", b"a\0b", b"12345678", b"123456789", b"x" * 48, b"x" * 49, b"x" * 50]

    def word():
        if rng.random() < share_of_rare:
            return rng.choice(common) + rng.randbytes(2)
        return rng.choice(common)

    def example(length):
        numbers = [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(length)]
        return encode_example({"n": numbers, "x": [rng.random() for _ in numbers], "s": [word() for _ in numbers]})

    records = [example(rng.randrange(40)) for _ in range(400)]

    assert_same_as_protobuf(records, {"n": "int64", "x": "float32", "s": "string"})


def test_encoded_values_come_back_with_their_types_and_defaults():
    rows = [{"n": True, "x": np.eye(2), "s": "é"}, {"n": -5, "x": None, "s": []}] * 20
    features = {"n": FixedLenFeature([], np.int64), "x": FixedLenFeature([2, 2], "float32", [9] * 4)}

    result = parse_example(map(encode_example, rows), features | {"s": FixedLenFeature([], str, "none")})

    assert result["n"][:2].tolist() == [1, -5] and result["s"][:2].tolist() == ["é".encode(), b"none"]
    assert result["x"].dtype == np.float32 and result["x"][:2].tolist() == [[[1, 0], [0, 1]], [[9, 9], [9, 9]]]


@pytest.mark.parametrize("value", [[1, "a"], 2**63, [[1], [2, 3]], {"a": 1}, np.array([2**63], np.uint64)])
def test_a_value_that_an_example_cannot_hold_is_refused(value):
    with pytest.raises(ConfigError, match="The feature 'v' must hold"):
        encode_example({"v": value})


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 1, 9, 999])] = rng.choices(
            [0, 1, 2, 0x0A, 0x12, 0x1A, 0x80, 0xFF, rng.randrange(256)], k=rng.choice([0, 1, 1, 1, 1, 11])
        )
    return bytes(data)


def test_a_damaged_example_is_refused_or_read_as_protobuf_reads_it():
    rng, compared = random.Random(0), 0
    types = {"n": "int64", "m": "int64", "x": "float32", "s": "string"}
    sound = encode_example({"n": [1, -1, 300], "m": 70_000, "x": [0.5] * 3, "s": ["ab", ""]})
    for _ in range(FUZZ_ROUNDS):
        record = damaged(sound, rng)
        records = [record] * 16 + [sound]
        try:
            parse_example(records, {name: VarLenFeature(dtype) for name, dtype in types.items()})
        except DataError as error:
            assert str(error).startswith("records[0]: ")
            continue
        with contextlib.suppress(DecodeError):  # Like TensorFlow, we do not look into entries that are not asked for.
            assert_same_as_protobuf(records, types)
            compared += 1
    assert compared


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_a_damaged_file_gives_our_error_or_only_sound_records(tmp_path, compression):
    rng, path, records = random.Random(0), tmp_path / "f", [b"", b"one", b"two\n" * 9]
    with TFRecordWriter(path, compression) as writer:
        list(map(writer.write, records))
    sound = path.read_bytes()
    for _ in range(FUZZ_ROUNDS // 5):
        path.write_bytes(damaged(sound, rng))
        read = functools.partial(read_examples, path, 9, num_epochs=1, skip_bad_records=rng.random() < 0.5)
        for reader in TFRecordReader(compression), TextLineReader(compression=compression):
            try:
                found = {record for features, _ in read(reader) for record in features["x"]}
            except DataError as error:
                assert str(path) in str(error) or "No usable record" in str(error)
            else:
                assert found <= set(records) or isinstance(reader, TextLineReader)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("feature", [VarLenFeature("int64"), FixedLenFeature([], "int64", default_value=0)])
def test_a_sequence_example_gives_its_context_and_refuses_its_feature_lists(count, feature):
    records = [
        encode_example({"user": 7}) + b"\x12\x14\x0a\x12\x0a\x06tokens\x12\x08\x0a\x06\x1a\x04\x0a\x02\x01\x02"
    ] * count
    assert parse_example(records, {"user": FixedLenFeature([], "int64")})["user"].tolist() == [7] * count
    with pytest.raises(DataError, match="'tokens' is a feature list of a SequenceExample"):
        parse_example(records, {"tokens": feature})
