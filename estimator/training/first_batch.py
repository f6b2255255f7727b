"""An input may read what no setup shows, such as a file that is named inside a generator. Its first batch shows it.

A run records that batch, which it reads anyway. Only if a rerun finds another is the input read any more, to tell an
edit from an input that never repeats itself.
"""

import dataclasses
import logging
import time

from estimator.data import sketch
from estimator.data.cursor import peek_or_none
from estimator.data.loaders import rewind
from estimator.data.sketch import Sketch
from estimator.model.feed import Feed
from estimator.run import Setup
from estimator.run.setup.bytecode import digest
from estimator.run.setup.changes import INPUT, INPUT_CODE, Effect

_MOST_READS = 10  # A random input with few outcomes may well repeat itself once or twice.
_MOST_SECONDS = 5

_log = logging.getLogger(__name__)


def added_to(setup: Setup, saved: Setup, feed: Feed, *, is_finished: bool) -> Setup:
    """Returns today's setup with its first batch, which stays in the feed. All workers must call it."""
    if setup.data is None or setup.data.first_batch is None:
        return setup
    recorded = saved.data.first_batch if saved.data else None
    is_edited = any(change.effect is Effect.WEIGHTS for change in saved.diff(setup))
    if is_edited or (is_finished and not recorded):  # A restart must find the input unread.
        return setup
    start = feed.preview().state_dict()  # It has the state of a DataLoader's generators.
    parts = [setup.settings.get(INPUT), setup.code.get(INPUT_CODE), setup.contents.get(INPUT), setup.environment]
    context = digest(repr([feed.seed, feed.first_epoch, start, [sorted((each or {}).items()) for each in parts]]))
    try:
        today = read(feed, feed.distribution.broadcast(context), recorded)
    except Exception as error:
        if not is_finished or feed.distribution.num_replicas > 1:  # A finished run needs no data.
            raise
        _log.warning("Cannot tell whether the data has changed since this run finished: %s", error)
        return setup
    return dataclasses.replace(setup, data=dataclasses.replace(setup.data, first_batch=today))


def read(feed: Feed, context: str, recorded: Sketch | None) -> Sketch | None:
    """Returns the chief's first batch, or None if it is not the recorded one and the input does not repeat itself."""
    workers = feed.distribution
    start = feed.preview().state_dict().get("generators")

    def look() -> Sketch:
        return workers.broadcast(sketch.of(peek_or_none(feed.preview()), context))

    def put_back() -> None:
        feed.close()
        if start:
            rewind(feed.input_fn(), start)

    today = look()
    if not sketch.differ(recorded, today):
        return today
    put_back()
    deadline = time.monotonic() + _MOST_SECONDS
    for _ in range(_MOST_READS):
        again = look()
        put_back()
        if sketch.differ(today, again):
            return None
        if workers.any(time.monotonic() > deadline):
            break
    return today
