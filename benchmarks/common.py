"""What every benchmark shares: rounds in which the contestants take turns, and one way to print the result."""

import statistics


def in_turns(contestants, rounds=5):
    """Calls each contestant once a round, so that a noisy moment hits all alike. Returns the median of each."""
    results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def report(title, unit, results):
    print(f"\n{title}")
    for name, value in results.items():
        print(f"  {name:<44}{value:>14,.{0 if value >= 1000 else 3}f} {unit}")


def ratio(label, value, *, at_most=None, at_least=None):
    target = ""
    if at_most is not None:
        target = f"target <= {at_most}: {'met' if value <= at_most else 'MISSED'}"
    elif at_least is not None:
        target = f"target >= {at_least}: {'met' if value >= at_least else 'MISSED'}"
    print(f"  {label:<44}{value:>14.2f}x  {target}")
