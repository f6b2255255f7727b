"""The time to resume late in an epoch: from the call until the next step is taken, beside Hugging Face's Trainer.

An epoch has 1,000 batches of 8 examples, each of which takes 0.2 ms of work to load, and the run was saved at step 900.
The model is tiny, so this is the cost of finding the place in the input. Both go on with the batch that an unbroken run
would have had. Lightning is left out, as it starts a plain DataLoader's epoch again.
"""

import contextlib
import io
import logging
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers
from common import in_turns, ratio, report
from torch.optim.optimizer import register_optimizer_step_post_hook

from estimator import RunConfig
from estimator.integrations.transformers import TransformersEstimator

BATCH, BATCHES, SAVED_STEP, LOAD_SECS = 8, 1000, 900, 2e-4


class Examples(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        end = time.perf_counter() + LOAD_SECS
        while time.perf_counter() < end:
            pass
        tokens = (index + torch.arange(4)) % 16
        return {"input_ids": tokens, "labels": tokens}


def tiny_model():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))


def ours(folder, resume):
    model = TransformersEstimator(tiny_model(), folder, RunConfig(save_checkpoints_steps=SAVED_STEP), device="cpu")
    model.fit(Examples(), batch_size=BATCH, num_epochs=1)


def with_trainer(folder, resume):
    options = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "save_steps": SAVED_STEP}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", **options)
    transformers.Trainer(tiny_model(), arguments, train_dataset=Examples()).train(resume_from_checkpoint=resume)


class Killed(Exception):
    pass


def run_for(updates, train, folder, *, resume):
    """Returns the seconds until the last of so many updates, at which it ends the run."""
    times = []

    def count(*_):
        times.append(time.perf_counter())
        if len(times) == updates:
            raise Killed

    quiet = io.StringIO()
    with register_optimizer_step_post_hook(count), contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        start = time.perf_counter()
        with contextlib.suppress(Killed):
            train(str(folder), resume)
    return times[-1] - start


def resuming(train, root):
    run_for(SAVED_STEP + 20, train, root / "saved", resume=False)

    def seconds():
        shutil.rmtree(root / "resumed", ignore_errors=True)
        return run_for(1, train, shutil.copytree(root / "saved", root / "resumed"), resume=True)

    return seconds


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainers = {"TransformersEstimator": ours, "Trainer": with_trainer}
        results = in_turns({name: resuming(train, Path(folder, name)) for name, train in trainers.items()})
    report(f"Resuming at step {SAVED_STEP} of {BATCHES}", "s", results)
    ratio("TransformersEstimator / Trainer", results["TransformersEstimator"] / results["Trainer"])
