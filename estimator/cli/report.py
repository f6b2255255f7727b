"""An evaluation as people read it: short names, each class's scores, a baseline, and the columns that matter."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from estimator.cli.common import metric_rows, print_table
from estimator.inference.result import NO_TEST, Result
from estimator.metrics.baselines import BASELINE
from estimator.metrics.charts import CONFUSION, class_names
from monitors.terminal import printable

# The names of tf.contrib.learn. None marks a metric that repeats another, or that the confusion matrix shows.
_SHORT_NAMES = {
    "accuracy/baseline_label_mean": None,
    "accuracy/threshold_0.500000_mean": None,
    "labels/actual_label_mean": None,
    "labels/prediction_mean": None,
    "precision/positive_threshold_0.500000_mean": "precision",
    "recall/positive_threshold_0.500000_mean": "recall",
}
_MOST_COLUMNS = 10
_BAR_WIDTH = 20


def scores(result: Result) -> list[tuple[str, str]]:
    """Returns each metric's name and value. A regressor's include RMSE and R²."""
    metrics = result.metrics
    ours = result.charts.get(BASELINE, {}).get("model", {})
    found = _shortened({"loss": metrics["loss"], **ours, **metrics} if ours else metrics)
    if _positive_class(result) is not None:
        found.pop("threshold", None)
    return metric_rows(found)


def notes(result: Result) -> list[tuple[str, str]]:
    """Returns what is needed to read the scores: whether they are a test's, the positive class and the baseline."""
    is_validation = result.is_validation if result.metrics else result.cross_validation
    rows = [("Note", NO_TEST)] if is_validation else []
    if (positive := _positive_class(result)) is not None:
        above = 0.5 if result.threshold is None else result.threshold
        rows.append(("Positive class", f"{positive}, predicted above the threshold {above:.4g}"))
    if baseline := result.charts.get(BASELINE):
        found = ", ".join(map(" ".join, metric_rows(baseline["scores"])))
        rows.append(("Baseline", f"{found} (always predicting {baseline['predicts']})"))
    return rows


def print_details(result: Result) -> None:
    """Prints those of the out-of-fold scores, the confusion matrix and the columns' importance that there are."""
    if result.cross_validation:
        _print_cross_validation(result.cross_validation, class_names(result.classes))
    if matrix := result.charts.get(CONFUSION):
        _print_classes(matrix)
    if result.importance:
        _print_importance(result.importance)


def _print_classes(matrix: Mapping[str, Any]) -> None:
    names = [printable(name, one_line=True) for name in matrix["classes"]]
    heads = names = [name if len(name) <= 20 else f"{name[:17]}..." for name in names]
    if sum(map(len, names)) > 70:  # Columns then go by number, to keep a row on one line.
        heads = list(map(str, range(len(names))))
        names = [f"{place} {name}" for place, name in enumerate(names)]
    counts = np.array(matrix["counts"])
    digits = 0 if (counts == counts.round()).all() else 2  # Weights.
    _print_figures(["actual \\ predicted", *names], [heads, *([f"{n:.{digits}f}" for n in row] for row in counts)])

    shares = [
        [f"{true / whole:.3f}" if whole else "-" for whole in (predicted, actual, (predicted + actual) / 2)]
        for true, predicted, actual in zip(counts.diagonal(), counts.sum(axis=0), counts.sum(axis=1), strict=True)
    ]
    _print_figures(["class", *names], [["precision", "recall", "f1"], *shares])


def _print_importance(importance: Mapping[str, Any]) -> None:
    rises = [(name, rise) for name, rise in importance["rises"].items() if rise > 0]
    if not rises:
        return
    rows = [(name, f"+{rise:.3g}", "#" * round(_BAR_WIDTH * rise / rises[0][1])) for name, rise in rises]
    print(f"Column importance (rise in {importance['metric']} when the column is shuffled)")
    print_table(rows[:_MOST_COLUMNS], indent="  ")
    if others := len(importance["rises"]) - len(rows[:_MOST_COLUMNS]):
        print(f"  and {others} that {'matters' if others == 1 else 'matter'} less, or not at all")
    print()


def _print_cross_validation(report: Mapping[str, Any], classes: Sequence[str]) -> None:
    """Prints `Ensemble.cross_validation`, with a column for each member."""
    columns = [_shortened(each["metrics"]) for each in report.values()]
    rows = [["Out of fold", *report]]
    if len(report) > 1:
        rows.append(["weight", *(f"{each['weight']:.2f}" for each in report.values())])
    for name in dict.fromkeys(name for column in columns for name in column):
        title = f"{name} of {classes[1]}" if len(classes) == 2 and name in ("precision", "recall", "f1") else name
        found = (column.get(name) for column in columns)
        rows.append([title, *(_with_spread(each) if each else "-" for each in found)])
    print_table(rows)
    print()


def _with_spread(score: Mapping[str, Any]) -> str:
    spread = "(one fold)" if score["std"] is None else f"± {_figure(score['std'], 2)}"
    return f"{_figure(score['mean'], 4)} {spread}"


def _shortened(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """A metric that has the short name already, and so follows the model's threshold, takes precedence."""
    names = {name: _SHORT_NAMES.get(name, name) for name in metrics}
    return {short: metrics.get(short, metrics[name]) for name, short in names.items() if short}


def _figure(value: float, digits: int) -> str:
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e6 else f"{value:.{digits}g}"


def _positive_class(result: Result) -> str | None:
    classes = (result.charts.get(CONFUSION) or {}).get("classes", ())
    return classes[1] if len(classes) == 2 else None


def _print_figures(titles: Sequence[str], cells: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_table([title, *map(str.rjust, row, widths)] for title, row in zip(titles, cells, strict=True))
    print()
