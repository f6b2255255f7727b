"""Fine-tunes a Hugging Face model, which computes its own loss: `estimator train examples/torch/fine_tune.yaml`.

It needs `pip install transformers`. The texts are census records put into words, and the task is to tell who earns
more than $50,000. For texts of your own, replace `census`.
"""

import csv
import gzip
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from estimator import Objective
from estimator.backends.torch import TorchEstimator


class TextClassifier(TorchEstimator):
    def __init__(self, *, pretrained: str, n_classes: int = 2, **options):
        """`pretrained` is a name on the Hugging Face Hub, or a folder."""
        super().__init__(**options)
        self.pretrained, self.n_classes = pretrained, n_classes
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)

    def transform(self, features, labels):
        return dict(self.tokenizer(list(features["text"]), padding=True, truncation=True, return_tensors="pt")), labels

    def build(self, features, context):
        return AutoModelForSequenceClassification.from_pretrained(self.pretrained, num_labels=self.n_classes)

    def forward(self, variables, features, context):
        return {"probabilities": variables(**features).logits.softmax(1)}

    def objective(self, variables, features, labels, context):
        output = variables(**features, labels=labels)
        return Objective(output.loss, predictions={"probabilities": output.logits.softmax(1)})

    def default_metrics(self):
        return ["accuracy", "auc"]


def census(path: Path, rows: int | None = None, batch_size: int = 16, shuffle: bool = False):
    with gzip.open(path, "rt") as file:
        records = [record for record in csv.reader(file, skipinitialspace=True) if len(record) == 15][:rows]
    examples = [
        ({"text": f"Age {r[0]}, {r[3]}, {r[5]}, {r[6]}, {r[12]} hours a week."}, int(r[14].startswith(">")))
        for r in records
    ]
    return DataLoader(examples, batch_size, shuffle)
