"""Fine-tunes a text classifier on a JSON Lines file, and leaves a folder that Hugging Face's `pipeline()` loads.

    python examples/torch/classify_text.py examples/data/census.jsonl runs/classify_text

Each line is {"text": ..., "label": ...}, and every tenth is held out. It needs `pip install transformers`.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from estimator import RunConfig, read_jsonl
from estimator.backends.torch import TorchEstimator
from monitors import ValidationMonitor


class TextClassifier(TorchEstimator):
    def __init__(self, model_dir, config, *, pretrained, classes, **options):
        super().__init__(model_dir, config, **options)
        self.pretrained, self.classes = pretrained, classes
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)

    def transform(self, features, labels):
        return dict(self.tokenizer(list(features["text"]), padding=True, truncation=True, return_tensors="pt")), labels

    def build(self, features, context):
        names = dict(enumerate(self.classes))
        return AutoModelForSequenceClassification.from_pretrained(
            self.pretrained, id2label=names, label2id={name: number for number, name in names.items()}
        )

    def forward(self, module, features, context):
        logits = module(**features).logits
        return {"logits": logits, "probabilities": logits.softmax(1)}

    def loss(self, predictions, labels):
        return torch.nn.functional.cross_entropy(predictions["logits"], labels, reduction="none")

    def default_metrics(self):
        return ["accuracy", "macro_f1"]


def read_examples(path):
    """Returns the names of the classes, and (features, class number) for each line."""
    records = []
    for features, labels in read_jsonl(path, label="label", columns=["text"], types="string"):
        records += zip(features["text"], labels, strict=True)
    classes = sorted({label for _, label in records})
    if len(classes) < 2:
        raise SystemExit(f"{path} needs at least two different labels, but has {classes}.")
    return classes, [({"text": text}, classes.index(label)) for text, label in records]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("--pretrained", default="distilbert/distilbert-base-uncased", help="a name or a folder")
    parser.add_argument("--max-steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints, and between validations")
    args = parser.parse_args()

    classes, examples = read_examples(args.data)
    train = DataLoader([each for row, each in enumerate(examples) if row % 10], batch_size=16, shuffle=True)
    held_out = DataLoader(examples[::10], batch_size=64)
    model = TextClassifier(
        args.model_dir,
        RunConfig(tf_random_seed=7, save_checkpoints_steps=args.every, keep_checkpoint_max=1, save_summary_steps=5),
        pretrained=args.pretrained,
        classes=classes,
        optimizer=partial(torch.optim.AdamW, lr=5e-5),
        gradient_clip_norm=1,
    )
    validation = ValidationMonitor(input_fn=lambda: held_out, every_n_steps=args.every)
    model.fit(train, max_steps=args.max_steps, monitors=[validation])

    folder = args.model_dir / "pretrained"
    model.get_module("best").save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    text = examples[0][0]["text"]
    print(f"{folder} says of {text!r}: {pipeline('text-classification', str(folder))(text, truncation=True)}")


if __name__ == "__main__":
    main()
