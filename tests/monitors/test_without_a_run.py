"""A monitor's hooks can be called by hand."""

from unittest.mock import Mock

import pytest

from monitors import ProgressBar, Session, StopAtStep, SummarySaver, ValidationMonitor


def test_a_monitor_that_needs_no_session_works_alone():
    monitor = StopAtStep(last_step=2)
    monitor.begin()
    assert [bool(monitor.step_end(step, {"loss": 1.0})) for step in (1, 2)] == [False, True]


@pytest.mark.parametrize("monitor", [ProgressBar(), ValidationMonitor([[1.0]])])
def test_a_monitor_that_needs_a_session_says_so(monitor):
    with pytest.raises(AttributeError, match=f"{type(monitor).__name__} needs a run"):
        monitor.begin()


def test_a_mock_serves_as_a_session():
    monitor = SummarySaver()
    monitor.session = Mock(spec=Session, global_step=0, **{"variable_names.return_value": []})
    monitor.begin()
    monitor.step_begin(1)
    monitor.step_end(1, {"loss": 0.5})
    monitor.session.write_scalars.assert_called_once_with(1, {"loss": 0.5})
