"""Made the folder format_1, with `python -m tests.search.sweep.make_format_1`.

That folder stands for every sweep that users have on their disks. Never make it again: fix the code that reads it.
"""

import shutil
import tempfile
from pathlib import Path

from tests.search.sweep import project

FOLDER = Path(__file__).with_name("format_1")
RATES = [0.05, 1e-4, 1e30, 0.1]  # Completed, pruned, diverged, and killed at step 15.


def write(folder):
    return project.write(folder, {project.RATE: RATES}, pruner={"type": "ThresholdPruner", "upper": 3})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = write(Path(name))
        (folder / "trial-003@15").write_text("time.sleep(1); os.killpg(0, signal.SIGKILL)")
        project.run_apart(folder)
        shutil.copytree(folder / "run/sweep", FOLDER, ignore=shutil.ignore_patterns(".lock", "train.log"))
