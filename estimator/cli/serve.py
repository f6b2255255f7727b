"""Serve the newest export over HTTP, with TensorFlow Serving's REST API."""

import argparse
import re

from estimator import storage
from estimator.cli import common
from estimator.errors import ConfigError, check_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export_dir", metavar="EXPORT_DIR", help="a folder of numbered exports, or one of them")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: this machine alone)")
    parser.add_argument("--port", type=int, default=8501, help="the port to listen on (default: 8501; 0 takes any)")
    parser.add_argument("--name", default="model", help="the model's name in URLs (default: model)")
    parser.add_argument("--model", metavar="CONFIG", help="for an export of your own class: a config that names it")
    parser.add_argument(
        "--timeout",
        type=float,
        default=30,
        metavar="SECS",
        help="the time to send a request, to answer it, and to read the answer (default: 30 for each)",
    )


def run(arguments: argparse.Namespace) -> int:
    from estimator.serving.server import serve
    from estimator.serving.versions import Versions

    if not re.fullmatch(r"[\w.-]+", arguments.name):
        raise ConfigError(f"--name is part of a URL, so it takes letters, digits and _.- only, not {arguments.name!r}.")
    check_number("--timeout", arguments.timeout, positive=True)
    model = common.load_config(arguments.model).estimator() if arguments.model else None
    versions = Versions(storage.resolve(arguments.export_dir), model)
    serve(versions, arguments.name, arguments.host, arguments.port, arguments.timeout)
    return common.OK
