"""LoRA on a causal language model, with gradient accumulation, sampled text, and checkpoints of the adapters alone.

    python examples/torch/lora.py examples/data/census.jsonl runs/lora --prompt "Age 40,"

Each line is {"text": ...}, and every tenth is held out. It needs `pip install transformers peft`.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from estimator import Objective, RunConfig
from estimator.backends.torch import TorchEstimator
from monitors import EveryN, ValidationMonitor

MAX_TOKENS = 128


class LanguageModel(TorchEstimator):
    def __init__(self, model_dir, config, *, pretrained, rank=4, **options):
        super().__init__(model_dir, config, **options)
        self.pretrained, self.rank = pretrained, rank
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained, padding_side="right")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def transform(self, features, labels):
        texts = [text + self.tokenizer.eos_token for text in features["text"]]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        return dict(tokens), tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)

    def build(self, features, context):
        adapters = LoraConfig(task_type="CAUSAL_LM", r=self.rank, lora_alpha=4 * self.rank, lora_dropout=0.05)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(self.pretrained), adapters)

    def objective(self, module, features, labels, context):
        # Weighed by its tokens, a batch counts as it would in one large batch, both in accumulation and in validation.
        return Objective(module(**features, labels=labels).loss, weight=(labels[:, 1:] != -100).sum())


class SampleText(EveryN):
    """Continues a prompt with the weights in training, and shows that here and in TensorBoard."""

    def __init__(self, prompt, every_n_steps):
        super().__init__(every_n_steps, first_n_steps=0)
        self.prompt = prompt

    def set_estimator(self, estimator):
        super().set_estimator(estimator)
        self._model = estimator

    def every_n_post_step(self, step, session):
        graph, tokenizer = self._model.graph, self._model.tokenizer
        module = graph.context(training=False).variables  # In eval mode, with generators seeded by the step.
        prompt = tokenizer(self.prompt, return_tensors="pt").to(graph.device)
        tokens = module.generate(**prompt, do_sample=True, max_new_tokens=24, pad_token_id=tokenizer.pad_token_id)
        text = tokenizer.decode(tokens[0], skip_special_tokens=True)
        session.write_text("sample", text)
        print(f"Step {step}: {text!r}")


def read_examples(path):
    examples = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.strip() and (text := json.loads(line)["text"].strip()):
                examples.append({"text": text})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SystemExit(f'{path}:{number} must be UTF-8 JSON with a string as "text": {error}') from None
    return examples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("--pretrained", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--prompt", default="The")
    parser.add_argument("--max-steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints, validations and samples")
    args = parser.parse_args()

    examples = read_examples(args.data)
    train = DataLoader([each for row, each in enumerate(examples) if row % 10], batch_size=4, shuffle=True)
    held_out = DataLoader(examples[::10], batch_size=16)
    model = LanguageModel(
        args.model_dir,
        RunConfig(tf_random_seed=7, save_checkpoints_steps=args.every, save_summary_steps=5),
        pretrained=args.pretrained,
        optimizer=partial(torch.optim.AdamW, lr=1e-3),
        accumulate_steps=4,
        gradient_clip_norm=1,
        save_frozen=False,
    )
    validation = ValidationMonitor(input_fn=lambda: held_out, every_n_steps=args.every)
    model.fit(train, max_steps=args.max_steps, monitors=[validation, SampleText(args.prompt, args.every)])

    folder = args.model_dir / "adapter"
    model.get_module("best").save_pretrained(folder)
    print(f"The best adapters are in {folder}, for peft's AutoPeftModelForCausalLM.from_pretrained.")


if __name__ == "__main__":
    main()
