"""LoRA on a causal language model, with gradient accumulation, sampled text, and checkpoints of the adapters alone.

    python examples/torch/lora.py examples/data/census.jsonl runs/lora --prompt "Age 40,"

Each line is {"text": ...}, and every tenth is held out. It needs the `transformers` extra, and `peft`.
"""

import argparse
import json
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from estimator import RunConfig
from estimator.integrations.transformers import TransformersEstimator
from monitors import EveryN, ValidationMonitor

MAX_TOKENS = 128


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


def read_texts(path):
    texts = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.strip() and (text := json.loads(line)["text"].strip()):
                texts.append(text)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SystemExit(f'{path}:{number} must be UTF-8 JSON with a string as "text": {error}') from None
    return texts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("--pretrained", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--prompt", default="The")
    parser.add_argument("--max-steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints, validations and samples")
    args = parser.parse_args()

    def with_adapters():
        adapters = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, lora_dropout=0.05)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(args.pretrained), adapters)

    tokenizer = AutoTokenizer.from_pretrained(args.pretrained, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [text + tokenizer.eos_token for text in read_texts(args.data)]
    tokens = tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]
    examples = [{"input_ids": each, "labels": each} for each in tokens]

    model = TransformersEstimator(
        with_adapters,
        args.model_dir,
        RunConfig(tf_random_seed=7, save_checkpoints_steps=args.every, save_summary_steps=5),
        tokenizer=tokenizer,
        collator=DataCollatorForSeq2Seq(tokenizer),  # It pads labels too, so the end of a text is learned.
        learning_rate=1e-3,
        batch_size=4,
        accumulate_steps=4,
        save_frozen=False,
    )
    train = [each for row, each in enumerate(examples) if row % 10]
    validation = ValidationMonitor(examples[::10], every_n_steps=args.every)
    model.fit(train, max_steps=args.max_steps, monitors=[validation, SampleText(args.prompt, args.every)])
    print(f"The best adapters and their base model are in {model.export(args.model_dir / 'export')}.")


if __name__ == "__main__":
    main()
