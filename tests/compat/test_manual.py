"""The code on the manual's page for TensorFlow runs."""

import re
import runpy
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"


def test_its_python_blocks_run_in_order_in_an_empty_folder(tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    script = tmp_path / "script.py"
    script.write_text("".join(blocks), "utf-8")
    monkeypatch.chdir(tmp_path)

    runpy.run_path(str(script), run_name="__main__")

    assert list(tmp_path.glob("served/*/saved_model.pb"))
