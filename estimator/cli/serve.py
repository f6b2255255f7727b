"""Serve the newest export over HTTP, with TensorFlow Serving's REST API."""

import argparse
import re

from estimator import storage
from estimator.cli import common
from estimator.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export_dir", metavar="EXPORT_DIR", help="a folder of numbered exports, or one of them")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: this machine alone)")
    parser.add_argument("--port", type=int, default=8501, help="the port to listen on (default: 8501; 0 takes any)")
    parser.add_argument("--name", default="model", help="the model's name in URLs (default: model)")
    parser.add_argument("--model", metavar="CONFIG", help="for an export of your own class: a config that names it")


def run(arguments: argparse.Namespace) -> int:
    try:
        from estimator.serving.server import serve
    except ImportError as error:
        raise ConfigError(str(error)) from None
    from estimator.serving.versions import Versions

    if not re.fullmatch(r"[\w.-]+", arguments.name):
        raise ConfigError(f"--name is part of a URL, so it takes letters, digits and _.- only, not {arguments.name!r}.")
    model = common.load_config(arguments.model).estimator() if arguments.model else None
    serve(Versions(storage.resolve(arguments.export_dir), model), arguments.name, arguments.host, arguments.port)
    return common.OK
