"""Tests exact resuming: kills a training command at random, and compares its result with an unbroken run's."""

from estimator.crashtest.killing import Report, crash_test

__all__ = ["Report", "crash_test"]
