"""A run's folder: its format, setup, state, retention and curves, and the upgrade of older ones. Start at `folder`."""

from estimator.run.folder import Run
from estimator.run.outcome import Ending, Outcome
from estimator.run.progress import Progress
from estimator.run.setup import Change, Setup
