"""tf.gfile and tf.io.gfile, for local files."""

import glob
import os
import shutil
from typing import IO, Any

from estimator import storage
from estimator.compat.unsupported import Namespace, refuse


def _local(path: Any) -> str:
    if storage.is_url(name := os.fsdecode(path)):
        refuse("URLs in tf.gfile", "Use fsspec. A model_dir and input files may be URLs (docs/object-stores.md)")
    return name


def _open(name: Any, mode: str = "r") -> IO[Any]:
    return open(_local(name), mode, encoding=None if "b" in mode else "utf-8")


_FUNCTIONS = {
    ("Exists", "exists"): lambda path: os.path.exists(_local(path)),
    ("IsDirectory", "isdir"): lambda path: os.path.isdir(_local(path)),
    ("ListDirectory", "listdir"): lambda path: os.listdir(_local(path)),
    ("Glob", "glob"): lambda pattern: sorted(glob.glob(_local(pattern))),
    ("MakeDirs", "makedirs"): lambda path: os.makedirs(_local(path), exist_ok=True),
    ("Remove", "remove"): lambda path: os.remove(_local(path)),
    ("DeleteRecursively", "rmtree"): lambda path: shutil.rmtree(_local(path)),
    ("GFile", "GFile"): _open,
}

OLD = Namespace("tf.gfile", Open=_open, FastGFile=_open, **{old: each for (old, _), each in _FUNCTIONS.items()})
NEW = Namespace("tf.io.gfile", **{new: each for (_, new), each in _FUNCTIONS.items()})
