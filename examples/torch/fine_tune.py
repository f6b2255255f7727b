"""The model and the data of fine_tune.yaml: `estimator train examples/torch/fine_tune.yaml`.

It needs the `transformers` extra. The texts are census records put into words, and the task is to tell who earns more
than $50,000. For texts of your own, replace `census`.
"""

import csv
import gzip
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


def classifier():
    return AutoModelForSequenceClassification.from_pretrained(PRETRAINED, id2label={0: "<=50K", 1: ">50K"})


def tokenizer():
    return AutoTokenizer.from_pretrained(PRETRAINED)


def census(path: Path, rows: int):
    with gzip.open(path, "rt") as file:
        records = [record for record in csv.reader(file, skipinitialspace=True) if len(record) == 15][:rows]
    tokenize = tokenizer()
    return [
        {**tokenize(f"Age {r[0]}, {r[3]}, {r[5]}, {r[6]}, {r[12]} hours a week."), "label": int(r[14].startswith(">"))}
        for r in records
    ]
