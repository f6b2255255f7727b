"""The README and the manual stay true: their Python runs, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """Returns the page's Python blocks as one script, each line under its number in the page."""
    text, script = page.read_text("utf-8"), ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def prose_of(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors_in(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    url = urlsplit(link)
    target = page.parent / unquote(url.path) if url.path else page
    if url.scheme:
        return True
    return target.exists() and (not url.fragment or target.suffix != ".md" or url.fragment in anchors_in(target))


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run_in_order_in_an_empty_folder(page, tmp_path):
    script, folder = tmp_path / f"{page.name}.py", tmp_path / "empty"
    script.write_text(script_of(page), "utf-8")
    folder.mkdir()

    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose_of(page)))

    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    manual = prose_of(PAGES[0]).partition("## Manual")[2]

    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in manual] == []
