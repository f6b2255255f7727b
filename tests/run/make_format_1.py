"""Made the folder format_1, with `python -m tests.run.make_format_1`.

That folder stands for every run that users have on their disks. Never make it again: fix the code that cannot read it.
"""

from pathlib import Path

from monitors import ValidationMonitor
from tests.run.runs import X, Y, train

FOLDER = Path(__file__).with_name("format_1")


def run(folder, max_steps, **options):
    validator = ValidationMonitor(
        X, Y, every_n_steps=4, early_stopping_metric="examples", early_stopping_rounds=16, **options
    )
    return train(folder, max_steps, validator, keep=1)


if __name__ == "__main__":
    FOLDER.mkdir()
    run(FOLDER, 13)
    (FOLDER / ".lock").unlink(missing_ok=True)
