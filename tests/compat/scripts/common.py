"""What the scripts share. They run under Python 3.7 too; see ../record.py."""

import json
import os

import numpy as np
import pandas as pd

DATA = os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "..", "..", "examples", "data")
MEASURES = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
SPECIES = ["Adelie", "Chinstrap", "Gentoo"]
CENSUS = [
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation", "relationship"),
    *("race", "gender", "capital_gain", "capital_loss", "hours_per_week", "native_country", "income"),
]


def penguins():
    """Returns a training and a test frame, with standardized measures."""
    frame = pd.read_csv(os.path.join(DATA, "penguins.csv")).dropna()
    frame[MEASURES] = (frame[MEASURES] - frame[MEASURES].mean()) / frame[MEASURES].std()
    frame = frame.iloc[np.random.RandomState(0).permutation(len(frame))]
    return frame[:240].copy(), frame[240:].copy()


def census():
    frame = pd.read_csv(os.path.join(DATA, "adult.data.gz"), names=CENSUS, skipinitialspace=True, nrows=3000)
    return frame[:2000].copy(), frame[2000:].copy()


def show(label, result):
    """Prints a line with the type, shape and value of everything in a result."""
    print(json.dumps({label: described(result)}))


def described(value):
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    array = np.asarray(value)
    items = [each.decode() if isinstance(each, bytes) else each for each in array.ravel().tolist()]
    return [f"{type(value).__name__} of {type(array.flat[0]).__name__} {list(array.shape)}", items]
