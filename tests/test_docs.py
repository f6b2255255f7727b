"""The README and the manual stay true: their code runs, their links lead somewhere, and they leave nothing out."""

import configparser
import http.client
import inspect
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import estimator
from estimator.errors import Interrupted
from monitors import ProgressBar
from tests.test_public_api import documented_members, public_modules

ROOT = Path(__file__).parent.parent
README, DOCS = ROOT / "README.md", ROOT / "docs"
NEEDS_TENSORFLOW = DOCS / "migration.md"  # tests/compat runs its code.
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def script_of(page, language="python"):
    """Returns the page's blocks in a language as one script, each line under its number in the page."""
    text, script = page.read_text("utf-8"), ""
    for block in FENCE.finditer(text):
        if block[1] == language:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def transcript_of(page):
    """Returns each command of the page's console blocks, with the lines that it is shown to print."""
    command = r"^\$ ((?:[^'\n]|'[^']*')+)\n((?:(?!\$ ).*\n)*)"  # A quote may span lines.
    return [(line, shown.splitlines()) for line, shown in re.findall(command, script_of(page, "console"), re.MULTILINE)]


def check_command(command, shown, folder):
    """Runs a command of a transcript. Lines with figures may differ by machine, and the others must be printed."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)

    assert result.returncode == 0 or command.startswith("timeout"), result.stderr
    printed = [line.split() for line in (result.stdout + result.stderr).splitlines()]  # Figures set a table's widths.
    assert [line for line in shown if line and not re.search(r"\d|\.\.\.", line) and line.split() not in printed] == []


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


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page) and page != NEEDS_TENSORFLOW], ids=name_of)
def test_python_blocks_run_in_order_in_an_empty_folder(page, tmp_path):
    script, folder = tmp_path / f"{page.name}.py", tmp_path / "empty"
    script.write_text(script_of(page), "utf-8")
    folder.mkdir()

    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr


def test_the_readmes_commands_print_what_it_shows(tmp_path):
    transcript = transcript_of(README)

    assert transcript
    for command, shown in transcript:
        check_command(command, shown, tmp_path)


def test_the_table_tutorial_ends_in_a_server_that_answers(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    *steps, (serve, _), (curl, [answer, *_]) = transcript_of(DOCS / "tutorials/table.md")
    for command, shown in steps:
        check_command(command + " train.max_steps=20" * command.startswith("estimator train"), shown, tmp_path)

    _, url, _, body = shlex.split(curl)
    argv = [sys.executable, "-m", *shlex.split(serve), "--port=0"]
    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127.0.0.1:(\d+)", line)))
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                connection.request("POST", urlsplit(f"//{url}").path, body)
                [prediction] = json.load(connection.getresponse())["predictions"]
        finally:
            server.terminate()

    [expected] = json.loads(answer.replace("...", ""))["predictions"]
    assert prediction.keys() == expected.keys() and prediction["classes"] == expected["classes"]


def save_tiny_bert(folder):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "married", "never", "bachelors", "masters"]
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))


def test_the_fine_tuning_tutorial_survives_sigterm(tmp_path, monkeypatch):
    script = script_of(DOCS / "tutorials/fine-tune.md", "py")
    (tmp_path / "fine_tune.py").write_text(script, "utf-8")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    save_tiny_bert(tmp_path / re.search(r'PRETRAINED = "(.+)"', script)[1])  # A folder wins over the Hub's name.
    monkeypatch.chdir(tmp_path)

    def fine_tune(model_dir):
        monkeypatch.setattr(sys, "argv", ["fine_tune.py", model_dir])
        return runpy.run_path("fine_tune.py")["model"]

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(ProgressBar, "post_step", lambda _, step, __: step == 42 and signal.raise_signal(signal.SIGTERM))
        fine_tune("resumed")
    resumed, unbroken = fine_tune("resumed"), fine_tune("unbroken")

    assert (resumed.outcome.steps_run, unbroken.outcome.steps_run) == (96 - 42, 96)
    assert len({Path(run, "export/v000001/model.safetensors").read_bytes() for run in ("resumed", "unbroken")}) == 1


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose_of(page)))

    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_and_the_index_list_every_page():
    pages = [page.relative_to(DOCS).as_posix() for page in PAGES[1:] if page.parent.name != "api"] + ["api/index.md"]
    manual, index = prose_of(README).partition("## Manual")[2], prose_of(DOCS / "index.md")

    assert [page for page in pages if f"(docs/{page})" not in manual] == []
    assert [page for page in pages if f"({page}" not in index] == ["index.md"]


def test_the_readme_lists_every_extra_for_users():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    table = prose_of(README).partition("| Extra |")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[1:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}

    assert listed == set(setup["options.extras_require"]) - {"dev", "bench", "docs"}


def public_names():
    names = {
        f"{module.__name__}.{name}": getattr(module, name) for module in public_modules() for name in module.__all__
    }
    return names | {"estimator.SKCompat": estimator.SKCompat}


def is_documented(cls, member):
    """A method or a property has a docstring, perhaps inherited. An attribute is named in that of its class."""
    value = getattr(cls, member, None)
    if inspect.isroutine(value) or isinstance(value, property):
        return bool(inspect.getdoc(value))
    return any(re.search(rf"\b{member}\b", owner.__doc__ or "") for owner in cls.__mro__[:-1])


def test_every_public_name_has_a_docstring():
    names = public_names()
    members = [(cls, member) for cls, documented in documented_members().items() for member in documented]

    # A dataclass or a named tuple without a docstring is given its signature as one.
    assert [name for name, value in names.items() if re.fullmatch(r"(\w+\(.*)?", value.__doc__ or "")] == []
    assert [f"{cls.__name__}.{member}" for cls, member in members if not is_documented(cls, member)] == []


def test_the_api_reference_has_every_public_name():
    names = {name: value for name, value in public_names().items() if not inspect.ismodule(value)}
    listed = re.findall(r"^::: (.+)$", "".join(map(prose_of, DOCS.glob("api/*.md"))), re.MULTILINE)
    shown = [names[name] for name in listed if name in names]

    assert [name for name, value in names.items() if value not in shown] == []
