"""tf.app and its flags."""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from estimator.compat.unsupported import Namespace, missing_from


class _Flags:
    """Reads the command line when a flag is first looked at."""

    def __init__(self) -> None:
        self._parser = argparse.ArgumentParser(allow_abbrev=False, conflict_handler="resolve")

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._parser.parse_known_args()[0], name)
        setattr(self, name, value)
        return value

    def _definer(self, parse: Callable[[str], Any]) -> Callable[..., None]:
        def define(name: str, default: Any, help: str = "") -> None:
            options: dict[str, Any] = {"nargs": "?", "const": True} if parse is _truth else {}
            self._parser.add_argument(f"--{name}", type=parse, default=default, help=help.replace("%", "%%"), **options)
            if parse is _truth:
                self._parser.add_argument(f"--no{name}", dest=name, action="store_false", default=argparse.SUPPRESS)

        return define


def _truth(text: str) -> bool:
    return bool(("false", "true", "f", "t", "0", "1").index(text.lower()) % 2)


def run(main: Callable[[list[str]], Any] | None = None, argv: list[str] | None = None) -> NoReturn:
    """Calls `main`, by default that of the script, with the arguments that are not flags, and exits."""
    program, *arguments = sys.argv if argv is None else argv
    parser = _FLAGS._parser  # noqa: SLF001
    sys.exit((main or sys.modules["__main__"].main)([program, *parser.parse_known_args(arguments)[1]]))


_FLAGS = _Flags()
_KINDS: dict[str, Any] = {"string": str, "integer": int, "float": float, "bool": _truth, "boolean": _truth}
_KINDS["list"] = lambda text: text.split(",")

flags = Namespace("tf.flags", FLAGS=_FLAGS, **{f"DEFINE_{k}": _FLAGS._definer(v) for k, v in _KINDS.items()})  # noqa: SLF001

__getattr__ = missing_from("tf.app")
