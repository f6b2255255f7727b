"""A date or a logger does not cost the value that holds it its place in a checkpoint."""

import datetime
import logging

from tests.training.test_attributes import Line, train
from tests.training.usual_style import Hook


def test_a_history_with_dates_comes_back_whole(tmp_path):
    def keep(model, step):
        now = model.last_seen = datetime.datetime.now(datetime.timezone.utc)
        model.rows = [(step, now, now.date(), datetime.timedelta(1.5), logging.getLogger("mine"))]

    trained = train(Line, tmp_path, 2, Hook(keep))
    rerun = train(Line, tmp_path, 2, Hook(keep))
    assert rerun.rows == trained.rows
    assert not hasattr(rerun, "last_seen")
