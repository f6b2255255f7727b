"""Counts a program's calls of `fit`, which tells a loop that asks for another pass from a program that is run again.

A run records the number of the last call that trained it. Only a call with a higher number starts a used-up input
again. In a notebook a model outlives the cell that trains it, so each execution of a cell is a program of its own.
"""

import dataclasses

from monitors.notebook import cell_number


@dataclasses.dataclass(frozen=True)
class Calls:
    """How many calls without `steps` one model has completed, and in which `cell`, if any."""

    count: int = 0
    cell: int | None = None

    def in_this_cell(self) -> "Calls":
        cell = cell_number()
        return self if cell == self.cell else Calls(0, cell)

    def and_one_more(self) -> "Calls":
        return Calls(self.count + 1, self.cell)
