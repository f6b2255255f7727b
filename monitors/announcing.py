"""Messages that the user should see, even if they have not set logging up. `estimator` uses this too."""

import logging
import sys

from monitors.terminal import has_handlers, printable


def announce(log: logging.Logger, message: str) -> None:
    """Logs at INFO something the user should see, and prints it where nobody has set logging up."""
    if has_handlers(log):
        log.info("%s", message)
    elif log.getEffectiveLevel() <= logging.WARNING:
        print(printable(message), file=sys.stderr)
