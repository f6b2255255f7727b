"""A monitor that times the steps of a `fit` alone, without building, compiling or the last save."""

import time

from monitors import BaseMonitor


class Stopwatch(BaseMonitor):
    def __init__(self, warm_up, steps):
        super().__init__()
        self.marks, self.times = (warm_up, warm_up + steps), []

    def step_end(self, step, output):
        super().step_end(step, output)
        if step in self.marks:
            float(output["loss"])  # Waits for the device.
            self.note(step)

    def note(self, step):
        """A peer's loop calls this after each step."""
        if step in self.marks:
            self.times.append(time.perf_counter())

    def steps_per_second(self):
        return (self.marks[1] - self.marks[0]) / (self.times[1] - self.times[0])
