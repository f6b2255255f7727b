"""YAML text and command-line overrides, as a tree of nodes that know where they were written.

Scalars stay text here. The annotation of the receiving argument decides whether `12e3` is a number or a name.
"""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import yaml

from estimator import storage
from estimator.errors import ConfigError
from estimator.loggers.uris import without_secrets
from estimator.redaction import redact, redact_override
from estimator.run.folder import CONFIG_HEADER, Run

MAX_BYTES = 1 << 20
MAX_DEPTH = 50
MAX_VALUES = 100_000  # With every alias expanded.

BEST_HEADER = "# The sweep's best trial. `estimator sweep` rewrites this file, so edit a copy. Paths start from here.\n"

_OUR_HEADERS = CONFIG_HEADER.strip().encode(), BEST_HEADER.strip().encode()
_TAG = "tag:yaml.org,2002:"
_TYPE_NAME = re.compile(r"[A-Z]\w*|.+:[^\W\d]\w*")
_TOO_DEEP = f"The nesting is deeper than {MAX_DEPTH} levels, or an alias refers to itself."
_TOO_MANY = f"There are more than {MAX_VALUES:,} values once aliases are expanded."


@dataclasses.dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    keys: tuple[str, ...]  # The path from the root to this node.
    where: str  # A file and line, or an override.
    folder: Path  # What a path written here is relative to.
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL")

    @property
    def entries(self) -> "dict[str, Node]":
        if not isinstance(self.value, dict):
            raise self.error("Expected a block of keys.")
        return self.value

    def child(self, key: str, value: "str | list[Node] | dict[str, Node]") -> "Node":
        return Node(value, (*self.keys, key), self.where, self.folder)

    def error(self, problem: str) -> ConfigError:
        path = ".".join(self.keys)
        if isinstance(self.value, str):
            problem = problem.replace(repr(self.value), repr(redact(path, self.value)))
        return ConfigError(without_secrets(": ".join(filter(None, [self.where, path, problem]))))


def read(source: storage.PathArg) -> Node:
    """A restart moves the configs that we have written as they are, so their paths start from where they were."""
    if storage.is_url(source):
        raise ConfigError(f"A config must be a local file, and {storage.resolve(source)} is a URL. Download it first.")
    path = Path(source)
    if os.path.isdir(path):
        found = sorted(map(str, path.glob("*.y*ml")))
        guess = f" Did you mean {' or '.join(found)}?" if found else ""
        raise ConfigError(f"{path} is a folder, and a config is a YAML file.{guess}")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a config. Is it the right file?")
    folder = path.absolute().parent.resolve()
    is_ours = content.startswith(_OUR_HEADERS)
    root = _Reader(content, str(path), Run(folder).original_path() if is_ours else folder, numbered=True).tree(())
    if not isinstance(root.value, dict):
        raise root.error("A config is a block of keys such as model_dir, estimator and train.")
    if is_ours and "model_dir" in root.value:  # It alone has moved with the file.
        root.value["model_dir"] = dataclasses.replace(root.value["model_dir"], folder=folder)
    return root


def override(root: Node, assignment: str) -> None:
    """Applies one `dotted.key=value`, in which a number selects an item of a list."""
    new = read_override(assignment)
    assign(root, new.keys, new)


def read_override(assignment: str) -> Node:
    dotted, equals, text = assignment.partition("=")
    keys = tuple(dotted.strip().split("."))
    where = f"override {without_secrets(redact_override(assignment))!r}"
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise ConfigError(f"{where}: An override has the form dotted.key=value, such as train.max_steps=500.")
    # The shell has already removed one layer of quotes, so a `#` or `: ` in anything else is just text.
    if text.lstrip().startswith(("[", "{", "'", '"')):
        return _Reader(text, where, Path.cwd(), numbered=False).tree(keys)
    return Node(text.strip(), keys, where, Path.cwd())


def assign(root: Node, keys: tuple[str, ...], new: Node) -> None:
    """Puts `new` at `keys`, and makes the blocks on the way that are missing."""
    parent = root
    for depth, key in enumerate(keys, 1):
        here = Node({}, keys[:depth], new.where, new.folder)
        items: Any = parent.value
        if isinstance(items, str):
            raise here.error(f"{'.'.join(parent.keys) or 'The config'} is the value {items!r}, which has no keys.")
        if isinstance(items, list) and not (key.isdecimal() and int(key) < len(items)):
            raise here.error(f"{'.'.join(parent.keys)} is a list of {len(items)}; choose an item by number, from 0.")
        slot = int(key) if isinstance(items, list) else key
        if depth == len(keys):
            items[slot] = new
        elif (isinstance(items, dict) and slot not in items) or items[slot].is_null:
            items[slot] = here
        elif isinstance(name := items[slot].value, str) and _TYPE_NAME.fullmatch(name):  # Short for {type: name}.
            items[slot] = dataclasses.replace(items[slot], value={"type": items[slot]}, quoted=False)
        parent = items[slot]


class _Reader(yaml.SafeLoader):
    """Uses PyYAML only to parse into nodes. It constructs no objects, so no tag can run code."""

    def __init__(self, content: bytes | str, source: str, folder: Path, *, numbered: bool) -> None:
        self._source = source
        self._folder = folder
        self._numbered = numbered
        self._depth = 0
        self._composed = 0
        self._expanded = 0
        try:
            super().__init__(content)  # This decodes all of it.
        except yaml.reader.ReaderError as error:
            problem = f"{source} is not UTF-8 text at position {error.position} ({error.reason})."
            raise ConfigError(f"{problem} Save it as UTF-8.") from None

    def tree(self, keys: tuple[str, ...]) -> Node:
        try:
            top = self.get_single_node()
        except yaml.MarkedYAMLError as error:
            raise self._invalid(error) from None
        if top is None:
            raise ConfigError(f"{self._source} is empty. `estimator init DIR` writes a config to start from.")
        return self._expand(top, keys, top.start_mark, depth=0)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._composed += 1
        if self._depth > MAX_DEPTH or self._composed > 2 * MAX_VALUES:  # Keys are composed too.
            raise self._error(self.get_mark(), _TOO_DEEP if self._depth > MAX_DEPTH else _TOO_MANY)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Leaves untagged nodes without a tag, where PyYAML would guess their type."""
        return ""

    def _expand(self, raw: yaml.Node, keys: tuple[str, ...], mark: Any, depth: int) -> Node:
        self._expanded += 1
        if depth > MAX_DEPTH or self._expanded > MAX_VALUES:
            raise self._error(mark, _TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        if raw.tag and raw.tag.removeprefix(_TAG) not in ("str", "int", "float", "bool", "null", "seq", "map"):
            raise self._error(mark, f"The tag {raw.tag} is not supported. Name a class with `type:` instead.")
        where = self._where(mark)
        if isinstance(raw, yaml.ScalarNode):
            quoted = raw.tag == _TAG + "str" or (raw.style is not None and not raw.tag)
            return Node(raw.value, keys, where, self._folder, quoted)
        if isinstance(raw, yaml.SequenceNode):
            items = [self._expand(v, (*keys, str(i)), v.start_mark, depth + 1) for i, v in enumerate(raw.value)]
            return Node(items, keys, where, self._folder)
        return Node(self._entries(raw, keys, depth + 1), keys, where, self._folder)

    def _entries(self, raw: yaml.Node, keys: tuple[str, ...], depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for key, value in raw.value:
            name = key.value
            mark = key.start_mark
            if not isinstance(name, str):
                raise self._error(mark, "A key must be a name, not a list or a block.")
            if name in lines:
                twice = f"This key is given twice, on lines {lines[name]} and {mark.line + 1}. Remove one."
                raise self._error(mark, f"{'.'.join((*keys, name))}: {twice}")
            lines[name] = mark.line + 1
            if name != "<<":
                entries[name] = self._expand(value, (*keys, name), mark, depth)
                continue
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = self._expand(source, keys, mark, depth).value
                if not isinstance(merged, dict):
                    raise self._error(mark, "`<<` merges a block of keys, or a list of such blocks.")
                entries = merged | entries
        return entries

    def _where(self, mark: Any) -> str:
        return f"{self._source}:{mark.line + 1}" if self._numbered else self._source

    def _error(self, mark: Any, problem: str) -> ConfigError:
        return ConfigError(f"{self._where(mark)}: {problem}")

    def _invalid(self, error: yaml.MarkedYAMLError) -> ConfigError:
        mark: Any = error.problem_mark
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        problem = f"This is not valid YAML: {error.problem}{context}."
        # Two causes that cannot be seen in an editor, and one that comes with copying from a web page.
        lines = mark.buffer.split("\n")[: mark.line + 1]
        if "'\\t'" in problem:
            problem += " Indent and separate with spaces, not tabs."
        elif "'`'" in problem:
            problem += " Remove the ``` lines around the config."
        elif numbers := [number for number, line in enumerate(lines, 1) if "\xa0" in line.partition("#")[0]]:
            problem += f" Line {numbers[0]} has a no-break space, which YAML does not take for a space."
        return self._error(mark, problem)
