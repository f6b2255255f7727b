"""Counts a program's calls of `fit`, which tells a loop that asks for another pass from a program that is run again.

A run records the number of the last call that trained it, and the calls before that one. Those are done, and only a
call with a higher number starts a used-up input again. In a notebook a model outlives the cell that trains it, so each
execution of a cell is a program of its own.
"""

import dataclasses
from collections.abc import Mapping

from estimator.run import Progress
from monitors.notebook import cell_number


@dataclasses.dataclass(frozen=True)
class Calls:
    """The calls without `steps` that one model has completed in one `cell`, if any.

    Attributes:
        done: The number of the last call of each kind, by `Setup.as_call`. One that reached `max_steps` is left out,
            as the step shows that it is done.
    """

    count: int = 0
    cell: int | None = None
    done: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def in_this_cell(self) -> "Calls":
        cell = cell_number()
        return self if cell == self.cell else Calls(0, cell)

    def and_one_more(self, call: str, *, has_reached_limit: bool) -> "Calls":
        done = self.done if has_reached_limit else {**self.done, call: self.count}
        return Calls(self.count + 1, self.cell, done)

    def after_steps(self) -> "Calls":
        """A stream may bring any number of calls with `steps`. They only keep the next call from being the first."""
        return dataclasses.replace(self, count=max(self.count, 1))

    def record_in(self, progress: Progress, *, is_edited: bool) -> None:
        """Notes that the next call trains. Another program with the same setup must not undo what this one counted."""
        progress.call = self.count if is_edited else max(self.count, progress.call)
        for call, number in self.done.items():
            progress.done_calls[call] = max(number, progress.done_calls.get(call, 0))
