"""Records what the scripts print under TensorFlow 1.15.5. Run it with a Python 3.7 that has that and pandas."""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

for name in sys.argv[1:] or [path.stem for path in HERE.glob("scripts/*.py") if path.stem != "common"]:
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output([sys.executable, "-B", HERE / "scripts" / f"{name}.py"], cwd=folder)
    suffix = "json" if printed.startswith(b"{\n") else "jsonl"
    (HERE / "printed" / f"{name}.{suffix}").write_bytes(printed)
