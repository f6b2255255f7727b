"""A small run with all that is hard to resume, and ways to spoil what it writes."""

import json
from pathlib import Path

import fastcrc
import numpy as np

from estimator import RunConfig, list_checkpoints, optimizers
from tests.helpers import Noisy, make_rows

# The run in format_1 knows its input by the bits, and those of make_rows' labels depend on the BLAS.
X, Y = make_rows()[0], np.loadtxt(Path(__file__).with_name("labels.txt"))


def train(folder, max_steps, *monitors, every=10, keep=5):
    config = RunConfig(tf_random_seed=3, save_checkpoints_steps=every, keep_checkpoint_max=keep, save_summary_steps=2)
    model = Noisy(folder, config, optimizer=optimizers.Adam(0.01))
    return model.fit(X, Y, batch_size=8, max_steps=max_steps, monitors=monitors)


def names_in(folder):
    return [path.name for path in list_checkpoints(folder)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-5])


def empty(path):
    path.write_bytes(b"")


def flip_bit(path):
    content = np.fromfile(path, np.uint8)
    content[-4] ^= 1
    content.tofile(path)


def remove(path):
    path.unlink()


DAMAGE = [truncate, empty, flip_bit, remove]
FILES = ["manifest.json", "variables.safetensors", "optimizer.safetensors", "rank-0.safetensors"]


def rewrite_manifest(checkpoint, edit):
    """Edits a manifest, and checksums it as the manual describes."""
    fields = json.loads((checkpoint / "manifest.json").read_text())
    del fields["crc32c"]
    edit(fields)
    fields["crc32c"] = fastcrc.crc32.iscsi(json.dumps(fields, sort_keys=True).encode())
    (checkpoint / "manifest.json").write_text(json.dumps(fields))
