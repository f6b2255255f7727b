"""Files in an export that are for another library, such as the ones that Hugging Face's `from_pretrained` reads.

Their list is written before them and deleted after them, so that they can always be told from a user's own files.
"""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path

from estimator import storage
from estimator.storage import scratch

Attach = Callable[[Path], None]  # Writes them into an empty local folder.

_LIST = ".attachments"


def add(folder: Path, attach: Attach) -> None:
    with scratch.folder("export") as draft:
        attach(draft)
        storage.write_atomically(folder / _LIST, "\n".join(storage.names_in(draft)).encode())
        _copy(draft, folder)


def delete(folder: Path) -> None:
    names = storage.names_in(folder)
    storage.discard_draft(folder / _LIST)
    if _LIST in names:
        for name in set(names).intersection((folder / _LIST).read_text().splitlines()):
            _remove(folder / name)
        (folder / _LIST).unlink()


def _copy(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.is_dir():
            storage.make_folder(target / path.name)
            _copy(path, target / path.name)
        else:
            storage.write_with(functools.partial(shutil.move, path), target / path.name, checksum=len)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for name in storage.names_in(path):
        _remove(path / name)
    path.rmdir()
