"""A step of TransformersEstimator beside one of Hugging Face's Trainer, on the same model and examples.

Steps are timed from the end of one to the end of a later one, so reading and collating count, and starting does not.
"""

import logging
import tempfile
import time

import numpy as np
import transformers
from common import in_turns, ratio, report

from estimator import RunConfig
from estimator.integrations.transformers import TransformersEstimator
from monitors import BaseMonitor

WARM_UP, BATCH, WORDS = 5, 8, 1000
TOKENS = np.random.default_rng(0).integers(WORDS, size=(4096, 32)).tolist()


def sizes(width, layers):
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return {"vocab_size": WORDS, "num_attention_heads": 2, **shape}


def classifier(width, layers):
    examples = [{"input_ids": row, "label": row[0] % 2} for row in TOKENS]
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes(width, layers))), examples


def language_model(width, layers):
    examples = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes(width, layers))), examples


class OurClock(BaseMonitor):
    transient = ("times",)

    def __init__(self):
        super().__init__()
        self.times = []

    def step_end(self, step, output):
        super().step_end(step, output)
        self.times.append(time.perf_counter())


class TheirClock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *arguments, **options):
        self.times.append(time.perf_counter())


def milliseconds(clock):
    return 1000 * np.diff(clock.times[WARM_UP:]).mean()


def ours(module, examples, accumulate, steps):
    clock = OurClock()
    with tempfile.TemporaryDirectory() as folder:
        model = TransformersEstimator(module, folder, RunConfig(progress=False), accumulate_steps=accumulate)
        model.fit(examples, batch_size=BATCH, max_steps=steps, monitors=[clock])
    return milliseconds(clock)


def theirs(module, examples, accumulate, steps):
    clock = TheirClock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=accumulate,
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(module, arguments, train_dataset=examples, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return milliseconds(clock)


def compare(title, make, accumulate, steps):
    contestants = {"TransformersEstimator": ours, "Trainer": theirs}
    times = in_turns({name: lambda run=run: run(*make(), accumulate, steps) for name, run in contestants.items()})
    report(title, "ms a step", times)
    ratio("TransformersEstimator / Trainer", times["TransformersEstimator"] / times["Trainer"], at_most=1)


def main():
    compare("BERT, 2 layers of 32", lambda: classifier(32, 2), accumulate=1, steps=100)
    compare("Llama, 2 layers of 32, 4 batches a step", lambda: language_model(32, 2), accumulate=4, steps=40)
    compare("BERT, 4 layers of 256", lambda: classifier(256, 4), accumulate=1, steps=15)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
