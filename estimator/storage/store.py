"""Talking to an object store: finding its fsspec driver, and telling passing faults from permanent ones."""

import contextlib
import errno
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from estimator.errors import ConfigError, EstimatorError, how_to_install

Result = TypeVar("Result")

PAUSES_SECS = (0.1, 0.5, 2, 8, 20)  # Between the attempts at one request.

_IN_THE_EXTRA = ("s3", "s3a", "gs", "gcs")
_PERMANENT_NUMBERS = (errno.EINVAL, errno.EPERM, errno.ENOSYS, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_PERMANENT_WORDS = re.compile(r"credential|forbidden|unauthorized", re.IGNORECASE)
# s3fs and ssl report these with the errno of a mistake in the request, or of a missing file.
_BROKEN_TRANSFER = re.compile(r"\((IncompleteBody|BadDigest|InvalidPart|NoSuchUpload)\)|\[SSL: \w*BAD_RECORD_MAC")

_attempts: ContextVar[int | None] = ContextVar("attempts", default=None)

_log = logging.getLogger(__name__)


class StoreError(EstimatorError, OSError):
    """A store has refused a request, or has failed at it every time."""


class Refusal(StoreError):
    """The credentials are wrong, or lack the rights."""


class Outage(StoreError):
    """Every attempt has failed, through no mistake in the request. The same command may succeed later."""


def check_driver(url: str) -> None:
    scheme = url.partition("://")[0]
    try:
        import fsspec
    except ImportError:
        raise ConfigError(f"{url} is a URL, which needs fsspec. {how_to_install('remote')}") from None
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise ConfigError(
            f"{url} has the unknown scheme {scheme!r}. Use a local path, or a URL such as s3://bucket/folder."
        ) from None
    except ImportError as error:
        advice = how_to_install("remote") if scheme in _IN_THE_EXTRA else error
        raise ConfigError(f"The driver for {url} is missing. {advice}") from None


@contextlib.contextmanager
def attempts(limit: int) -> Iterator[None]:
    """Limits how often each request of this thread is tried."""
    before = _attempts.set(limit)
    try:
        yield
    finally:
        _attempts.reset(before)


def request(verb: str, url: str, action: Callable[[Any, str], Result]) -> Result:
    """Returns `action(filesystem, key)`, which must be safe to repeat.

    Whatever a driver raises becomes FileNotFoundError, FileExistsError or StoreError.
    """
    limit = _attempts.get() or len(PAUSES_SECS) + 1
    pauses = iter(PAUSES_SECS[: limit - 1])
    while True:
        try:
            return action(*_connect(url))
        except (FileExistsError, StoreError):
            raise
        except Exception as error:  # Drivers let through the classes of botocore, aiohttp and others.
            fault = f"{type(error).__name__}: {error}".rstrip(".")
            if not _BROKEN_TRANSFER.search(f"{error} {error.__cause__}"):
                _raise_if_permanent(error, f"cannot {verb} {url}", url, fault)
            if (pause := next(pauses, None)) is None:
                raise Outage(f"cannot {verb} {url} in {limit} attempts ({fault})") from error
            _log.warning("Could not %s %s (%s). Trying again.", verb, url, fault)
            time.sleep(pause)


def _raise_if_permanent(error: Exception, failure: str, url: str, fault: str) -> None:
    if isinstance(error, FileNotFoundError):
        if "bucket does not exist" in str(error):
            raise StoreError(f"{failure}: there is no such bucket; check its name or create it") from error
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", url) from error
    if "(PreconditionFailed)" in str(error.__cause__):  # s3fs knows it only in Amazon's own words.
        raise FileExistsError(errno.EEXIST, "File exists", url) from error
    if _is_refusal(error):
        raise Refusal(f"{failure} ({fault}); check the credentials and their rights") from error
    if _is_mistake(error):
        raise StoreError(f"{failure} ({fault})") from error


def _connect(url: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}  # It would hide the checkpoints of other processes.
    if url.startswith(("s3://", "s3a://")):
        from estimator.storage.s3 import S3FileSystem

        # botocore's silent retries would multiply those of s3fs and ours: half an hour for a server that hangs.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}} | configured
        return S3FileSystem(**options), url.partition("://")[2]
    return fsspec.url_to_fs(url, **options)


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403):
        return True
    # gcsfs and botocore have no common class for these, so their names and opening words must tell.
    return bool(_PERMANENT_WORDS.search(f"{type(error).__name__} {str(error)[:20]}"))


def _is_mistake(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in _PERMANENT_NUMBERS
    return isinstance(error, ValueError | TypeError | NotImplementedError) or "Validation" in type(error).__name__
