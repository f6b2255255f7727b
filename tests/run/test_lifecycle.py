"""Any order of saves, pins, damage and restarts keeps what it must, and no more."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from estimator import load_variable
from estimator.errors import CheckpointError
from estimator.run import Run, Setup
from estimator.run.checkpoints.format import Checkpoint, CheckpointFile, Manifest, folder_name
from estimator.run.checkpoints.writer import Writer
from estimator.run.recorder import Recorder
from tests.run.runs import DAMAGE, contents


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        (self.folder / "notes.txt").write_text("mine")
        self.step, self.pins, self.keep = 0, {}, 2
        self.saved, self.spoilt, self.set_aside = {}, set(), []
        self.believed_sound = set()  # A running writer does not read back what it has saved.
        self.writer = Writer(self.folder, self.keep)

    def teardown(self):
        shutil.rmtree(self.folder)

    def path(self, step):
        return self.folder / folder_name(step)

    def on_disk(self):
        return {step for step in self.saved if self.path(step).exists()}

    def recover(self, keep):
        self.writer = Writer(self.folder, keep)
        with Recorder(Run(self.folder), self.writer, (), None, is_chief=True) as recorder:
            checkpoint = recorder.read_latest()
            recorder.open_losses(checkpoint.manifest.step if checkpoint else 0)
            recorder.take_over(Setup(seed=0))
        return checkpoint

    def check_rotation(self, before):
        now = self.on_disk()
        counted = before - (self.spoilt - self.believed_sound)
        recent = sorted(step for step in counted if self.saved[step].scheduled)
        assert {self.step, *recent[-self.keep :], *self.pins.values()} & (before - self.spoilt) <= now
        pinned = {pin for step in now for pin in self.saved[step].pins.values()}
        assert len(now - pinned - self.spoilt - {self.step}) <= self.keep + len(self.spoilt)

    @rule(steps=st.integers(1, 3), pins=st.sets(st.sampled_from(["best", "best_other"])), scheduled=st.booleans())
    def save(self, steps, pins, scheduled):
        self.step += steps
        self.pins = self.pins | dict.fromkeys(pins, self.step)
        self.saved[self.step] = manifest = Manifest(self.step, self.pins, scheduled or not pins)
        before = self.on_disk() | {self.step}
        self.writer.save(
            Checkpoint(manifest, {"variables": CheckpointFile({"w": np.full(3, self.step)})}), lambda _: None
        )
        self.writer.wait()
        assert load_variable(self.folder, "w").tolist() == [self.step] * 3
        self.check_rotation(before)

    @precondition(lambda self: self.on_disk() - self.spoilt)
    @rule(data=st.data(), how=st.sampled_from(DAMAGE), name=st.sampled_from(["manifest.json", "variables.safetensors"]))
    def damage(self, data, how, name):
        step = data.draw(st.sampled_from(sorted(self.on_disk() - self.spoilt, reverse=True)))
        how(self.path(step) / name)
        self.spoilt.add(step)
        self.believed_sound.add(step)

    @rule(keep=st.integers(1, 3), during_a_save=st.booleans())
    def restart(self, keep, during_a_save):
        present = self.on_disk()
        if present and present <= self.spoilt:
            with pytest.raises(CheckpointError, match="is readable"):
                self.recover(keep)
            assert self.on_disk() == present
            return
        leftover = self.path(self.step + 1)
        if during_a_save:
            leftover.mkdir()
            for name in (".incomplete", "variables.safetensors"):
                (leftover / name).touch()
        self.step, self.keep = max(present - self.spoilt, default=0), keep
        self.set_aside += [contents(self.path(step)) for step in present if step > self.step]
        self.saved = {step: manifest for step, manifest in self.saved.items() if step <= self.step}
        self.spoilt &= self.saved.keys()
        self.believed_sound = set()

        checkpoint = self.recover(keep)

        assert (checkpoint.manifest.step if checkpoint else 0) == self.step
        self.pins = checkpoint.manifest.pins if checkpoint else {}
        assert not checkpoint or self.pins == self.saved[self.step].pins
        assert not leftover.exists()
        assert self.on_disk() == present & self.saved.keys()

    @invariant()
    def evidence_and_the_files_of_others_stay(self):
        kept = [contents(path) for path in self.folder.glob("damaged-*")]
        assert len(kept) == len(self.set_aside) and all(files in kept for files in self.set_aside)
        assert (self.folder / "notes.txt").read_text() == "mine"


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=25, stateful_step_count=20, derandomize=True, deadline=None)
