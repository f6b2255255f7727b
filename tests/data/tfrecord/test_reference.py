"""TensorFlow's recorded reading and parsing, replayed."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import estimator
from estimator import FixedLenFeature, SparseTensor, TextLineReader, TFRecordReader, VarLenFeature, parse_example
from estimator.errors import ConfigError, DataError
from tests.reference.differences import cases, overlay

FOLDER = Path(__file__).parents[2] / "reference" / "tfrecord"
READERS = {"TFRecordReader": TFRecordReader, "TextLineReader": TextLineReader}
READERS["GzipTFRecordReader"] = lambda: TFRecordReader("GZIP")
ERRORS = {"DataLossError": DataError, "InvalidArgumentError": DataError, "TypeError": TypeError}
ERRORS["ValueError"] = (ConfigError, DataError)


def described(features):
    return {
        name: VarLenFeature(each["dtype"])
        if each["kind"] == "VarLen"
        else FixedLenFeature(each["shape"], each["dtype"], each.get("default"))
        for name, each in features.items()
    }


def as_recorded(value):
    if isinstance(value, dict):
        return {name: as_recorded(item) for name, item in value.items()}
    if isinstance(value, SparseTensor):
        return {name: as_recorded(array.tolist()) for name, array in vars(value).items()}
    if isinstance(value, np.ndarray):
        return {"shape": list(value.shape), "values": as_recorded(value.tolist())}
    if isinstance(value, list):
        return [as_recorded(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return value if np.isfinite(value) else str(value)


def records_in(file, compression=None):
    for features, _ in estimator.read_batch_examples(file, 1, TFRecordReader(compression), False, 1):
        yield features["x"][0]


def batches_of(op, args, take=None):
    args = dict(args)
    if "reader" in args:
        args["reader"] = READERS[args["reader"]]
    if "features" in args:
        args["features"] = described(args["features"])
    if spec := args.get("parse_fn"):
        args["parse_fn"] = lambda record: {k: v[0] for k, v in parse_example([record], described(spec)).items()}
    for features, _ in itertools.islice(getattr(estimator, op)(**{"num_epochs": None} | args), take):
        keys = {"keys": features.pop("__key__")} if "keyed" in op else {}
        yield as_recorded({"data": features.get("x", features), **keys})


def parsed(file, features, rows=None, copies=1, **_):
    records = list(records_in(file))
    records = records if rows is None else [records[row] for row in rows]
    result = parse_example(records * copies, described(features))
    return as_recorded({name: value[: len(records)] for name, value in result.items()})


@pytest.mark.parametrize(("given", "recorded", "ours"), cases("tfrecord/expected.json"))
def test_reading_and_parsing_match_tensorflow(given, recorded, ours, monkeypatch):
    monkeypatch.chdir(FOLDER)
    expected = overlay(recorded, ours)
    error = ERRORS.get(expected.get("error") or expected.get("end"))

    if given["op"] == "parse_example":
        for copies in 1, 40:  # Many records take another path than a few.
            if error:
                with pytest.raises(error):
                    parsed(**given, copies=copies)
            else:
                assert parsed(**given, copies=copies) == expected
        return
    if given["op"] == "records":
        stream = map(bytes.hex, records_in(given["file"], given["compression"]))
    else:
        stream = batches_of(**given)
    wanted = expected.get("records_hex") or expected.get("batches", [])
    assert list(itertools.islice(stream, len(wanted))) == wanted
    if error:
        with pytest.raises(error):
            next(stream)
    else:
        assert list(stream) == []


def test_the_writer_gives_tensorflows_bytes(tmp_path):
    files = json.loads((FOLDER / "expected.json").read_text())["files"]
    kinds = {"int64": np.int64, "float": np.float32}
    with estimator.TFRecordWriter(tmp_path / "ours") as writer:
        for record in next(file for file in files if file["name"] == "part-0.tfrecord")["records"]:
            features = record["features"]
            writer.write({k: np.array(v, kinds[kind]) for k in features for kind, v in features[k].items()})

    assert (tmp_path / "ours").read_bytes() == (FOLDER / "part-0.tfrecord").read_bytes()
