"""MkDocs hooks that let a page link to any file of the repository, as it can on a code host.

MkDocs knows only `docs/`. So each file outside it that a page links to becomes a page under `repository/`, and the
link is pointed there.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
CODE_OR_LINK = re.compile(r"^```.*?^```$|`[^`\n]*`|\]\((?!\w+:)([^)\s#]+)", re.MULTILINE | re.DOTALL)

_origins: dict[str, str] = {}  # Each page's path in the repository, by its path in the site.


def _site_path(path: str) -> str:
    return path.removeprefix("docs/") if path.startswith("docs/") else f"repository/{path.replace('.', '-')}.md"


def _target(origin: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(origin), link))


def _as_markdown(path: str) -> str:
    text = (ROOT / path).read_text("utf-8")
    if path.endswith(".md"):
        return text
    return f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n```{Path(path).suffix[1:]}\n{text}```\n"


def on_files(files, config):
    _origins.clear()
    _origins.update({page.src_uri: f"docs/{page.src_uri}" for page in files.documentation_pages()})
    unread = list(_origins.values())
    while unread:
        origin = unread.pop()
        for link in filter(None, CODE_OR_LINK.findall(_as_markdown(origin))):
            path = _target(origin, link)
            if not path.startswith("docs/") and (ROOT / path).is_file() and _site_path(path) not in _origins:
                _origins[_site_path(path)] = path
                files.append(File.generated(config, _site_path(path), content=_as_markdown(path)))
                unread.append(path)


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri

    def pointed(match):
        if not match[1]:
            return match[0]
        return "](" + posixpath.relpath(_site_path(_target(_origins[here], match[1])), posixpath.dirname(here) or ".")

    return CODE_OR_LINK.sub(pointed, markdown)
