"""A small Llama under our loop, beside a hand-written loop, Lightning's Trainer and Hugging Face's.

The model has four layers of width 128, and trains on one CPU thread with AdamW, gradient clipping and batches of 8
sequences of 64 tokens, from a shuffling DataLoader. Each trainer keeps its defaults, but writes no checkpoint while the
clock runs. The clock starts after a warm-up, and is read in a hook of the optimizer, so it is the same for all.
"""

import contextlib
import io
import logging
import tempfile
import warnings

import lightning
import torch
import transformers
from common import in_turns, ratio, report
from stopwatch import Stopwatch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from estimator import Objective
from estimator.backends.torch import TorchEstimator
from estimator.integrations.lightning import LightningEstimator
from estimator.integrations.transformers import TransformersEstimator

BATCH, LENGTH, VOCABULARY = 8, 64, 1000
WARM_UP, STEPS = 3, 20
LAST_STEP = WARM_UP + STEPS

TOKENS = torch.randint(VOCABULARY, [100 * BATCH, LENGTH])
EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def adamw(parameters):
    return torch.optim.AdamW(parameters, 5e-5, fused=True)  # As Hugging Face's Trainer has it.


def loader():
    return DataLoader(EXAMPLES, BATCH, shuffle=True)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def training_step(self, batch, index):
        loss = self.model(**batch).loss
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return adamw(self.parameters())


class Subclass(TorchEstimator):
    def build(self, features, context):
        return llama()

    def objective(self, module, features, labels, context):
        return Objective(module(**features).loss)


def by_hand(folder):
    model = llama()
    optimizer = adamw(model.parameters())
    for _, batch in zip(range(LAST_STEP), loader(), strict=False):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def with_subclass(folder):
    Subclass(folder, optimizer=adamw, gradient_clip_norm=1.0, device="cpu").fit(loader(), max_steps=LAST_STEP)


def with_lightning_estimator(folder):
    LightningEstimator(Module(), folder, gradient_clip_norm=1.0, device="cpu").fit(loader(), max_steps=LAST_STEP)


def with_lightning(folder):
    trainer = lightning.Trainer(accelerator="cpu", max_steps=LAST_STEP, gradient_clip_val=1.0, default_root_dir=folder)
    trainer.fit(Module(), loader())


def with_transformers_estimator(folder):
    TransformersEstimator(llama(), folder, device="cpu").fit(EXAMPLES, batch_size=BATCH, max_steps=LAST_STEP)


def with_trainer(folder):
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=BATCH, max_steps=LAST_STEP, use_cpu=True, report_to="none"
    )
    transformers.Trainer(llama(), arguments, train_dataset=EXAMPLES).train()


def timed(train):
    def tokens_per_second():
        stopwatch = Stopwatch(WARM_UP, STEPS)
        steps = iter(range(1, LAST_STEP + 1))
        hook = register_optimizer_step_post_hook(lambda *_: stopwatch.note(next(steps)))
        quiet = io.StringIO()
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.redirect_stdout(quiet),
            contextlib.redirect_stderr(quiet),
        ):
            train(folder)
        hook.remove()
        return BATCH * LENGTH * stopwatch.steps_per_second()

    return tokens_per_second


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    contestants = {
        "hand-written torch": by_hand,
        "TorchEstimator": with_subclass,
        "Lightning": with_lightning,
        "LightningEstimator": with_lightning_estimator,
        "Trainer": with_trainer,
        "TransformersEstimator": with_transformers_estimator,
    }
    results = in_turns({name: timed(train) for name, train in contestants.items()}, rounds=7)
    report("Training a small Llama on one CPU thread", "tokens/s", results)
    for ours, peer, target in [
        ("TorchEstimator", "hand-written torch", 0.95),
        ("LightningEstimator", "Lightning", 1),
        ("TransformersEstimator", "Trainer", 1),
    ]:
        ratio(f"{ours} / {peer}", results[ours] / results[peer], at_least=target)
