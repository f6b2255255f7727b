"""Checkpoints that TensorFlow wrote are read without it, and bad ones raise only our own errors."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from estimator import list_variables, load_variable
from estimator.cli import main
from estimator.errors import CheckpointError, EstimatorError
from estimator.run.inspection import describe
from estimator.run.readers import tf_index
from estimator.storage import framing

RECORDED = Path(__file__).parents[1] / "reference" / "tf_checkpoints"


def copy_of(name, folder):
    return Path(shutil.copytree(RECORDED / name, folder / name))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def write_index(path, table, *, compression=b"\0", spoil=bytes):
    """Writes a table whose checksums are right, whatever `spoil` does to its content."""

    def block(entries):
        return b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in entries) + b"\0\0\0\0\1\0\0\0"

    def sealed(content):
        content = pa.compress(content, "snappy", asbytes=True) if compression == b"\1" else content
        return content + compression + framing.FOOTER.pack(framing.masked_crc(content + compression))

    data = sealed(spoil(block(table.items())))
    index = sealed(block([(b"~", b"\0" + varint(len(data) - 5))]))
    footer = (b"\0\0" + varint(len(data)) + varint(len(index) - 5)).ljust(40, b"\0") + tf_index.MAGIC
    path.write_bytes(data + index + footer)


def table_of(index):
    return {key: value for key, value in tf_index.entries(index.read_bytes()) if not key.startswith(b"fill/")}


@pytest.mark.parametrize("name", ["learn_dnn", "wide_deep", "saver", "tf2_object"])
def test_every_tensor_equals_the_recording(name):
    folder = RECORDED / name
    tensors, numbers = json.loads((folder / "model.json").read_bytes())["tensors"], np.load(folder / "expected.npz")

    listed = [pair for pair in list_variables(folder) if not pair[0].startswith("fill/")]
    assert listed == sorted((tensor["name"], tuple(tensor["shape"])) for tensor in tensors)
    for tensor in tensors:
        value = load_variable(folder, tensor["name"])
        if tensor["dtype"] == "string":
            texts = tensor["values"] if tensor["shape"] else [tensor["values"]]
            assert value.ravel().tolist() == [text.encode("latin-1") for text in texts]
        else:
            np.testing.assert_array_equal(value, numbers[tensor["name"]], strict=True)


def test_an_index_of_several_blocks_is_read_to_its_end():
    assert load_variable(RECORDED / "saver", "fill/149/" + "x" * 1900) == 149


def test_object_checkpoints_need_no_suffix():
    assert load_variable(RECORDED / "tf2_object", "step") == 12


@pytest.mark.parametrize("written", ["/gone/model.ckpt-40", r"C:\\Users\\Zo\303\253\\model.ckpt-40", None])
def test_a_moved_folder_is_read(written, tmp_path):
    folder = copy_of("learn_dnn", tmp_path)
    (folder / "checkpoint").unlink()
    if written:
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{written}"\r\n')

    for path in (folder, folder / "model.ckpt-40", folder / "model.ckpt-40.index"):
        assert load_variable(path, "global_step") == 40


def test_an_exporters_folder_means_its_newest_saved_model(tmp_path):
    for timestamp, name in [("999", "learn_dnn"), ("1000", "wide_deep")]:
        (variables := tmp_path / timestamp / "variables").mkdir(parents=True)
        for file in (RECORDED / name).glob("model.ckpt-*"):
            shutil.copy(file, variables / f"variables{file.suffix}")

    assert load_variable(tmp_path, "global_step") == 200
    for path in (tmp_path / "999", tmp_path / "999" / "saved_model.pb"):
        assert load_variable(path, "global_step") == 40


def test_unrelated_checkpoints_are_not_guessed_between(tmp_path):
    for name in ("encoder-5.index", "decoder-9.index"):
        (tmp_path / name).touch()

    with pytest.raises(EstimatorError, match="decoder-9, encoder-5"):
        list_variables(tmp_path)


def test_inspect_lists_variables_and_finds_damage(tmp_path, capsys):
    folder = copy_of("wide_deep", tmp_path)
    assert main(["inspect", str(folder), "--verify"]) == 0
    shown = capsys.readouterr().out
    assert "step 200" in shown and "dnn/logits/kernel" in shown

    shard = folder / "model.ckpt-200.data-00001-of-00002"
    shard.write_bytes(b"x" + shard.read_bytes()[1:])
    assert main(["inspect", str(folder), "--verify", "--json"]) == 1
    assert "checksum" in json.loads(capsys.readouterr().out)["checkpoints"][0]["problem"]
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        load_variable(folder, "dnn/logits/kernel")


def test_an_index_compressed_with_snappy_gives_the_same_tensors(tmp_path):
    index = copy_of("learn_dnn", tmp_path) / "model.ckpt-40.index"
    write_index(index, table_of(index), compression=b"\1")
    assert list_variables(index) == list_variables(RECORDED / "learn_dnn")
    for name, _ in list_variables(index):
        np.testing.assert_array_equal(load_variable(index, name), load_variable(RECORDED / "learn_dnn", name))


def test_what_is_not_supported_is_refused_by_name(tmp_path):
    index = copy_of("learn_dnn", tmp_path) / "model.ckpt-40.index"
    table = table_of(index)
    for cause, changes, options in [
        ("variant", {b"global_step": b"\x08\x15"}, {}),
        ("big-endian", {b"": b"\x08\x01\x10\x01"}, {}),
        ("unknown compression", {}, {"compression": b"\2"}),
    ]:
        write_index(index, table | changes, **options)
        with pytest.raises(CheckpointError, match=cause):
            load_variable(index, "global_step")

    index.rename(index.with_suffix(""))
    with pytest.raises(CheckpointError, match="V1 checkpoint format"):
        list_variables(index.parent)


@pytest.mark.parametrize("name", ["saver", "tf2_object"])
def test_fuzzing_raises_only_our_errors(name, tmp_path):
    rng, folder = random.Random(0), copy_of(name, tmp_path)
    (index,) = folder.glob("*.index")
    table = table_of(index)
    write_index(index, table)
    files = {path: path.read_bytes() for path in (index, folder / "checkpoint", *sorted(folder.glob("*.data-*")))}

    def spoil(content):
        content = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(content) + 1)
            content[place : place + rng.choice([0, 1, 1, 1, 9])] = rng.choice([rng.randbytes(1), b"\0", b"\xff" * 9])
        return bytes(content)

    refused = 0
    for attempt in range(450):
        for path, content in files.items():
            path.write_bytes(content)
        path, key = rng.choice(list(files)), rng.choice(list(table))
        if attempt % 3 == 0:
            path.write_bytes(spoil(files[path]))
        elif attempt % 3 == 1:
            write_index(index, table, spoil=spoil)
        else:
            write_index(index, table | {key: spoil(table[key])})
        refused += 1
        with contextlib.suppress(EstimatorError):
            refused -= not describe(folder, verify=True)["checkpoints"][0]["problem"]
    assert refused > 250
