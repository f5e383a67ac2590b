"""Reaching a URL: one connection for each server, and calls that are tried again."""

from __future__ import annotations

import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from plait.errors import ConfigError, DataError, PlaitError
from plait.io import failures
from plait.io.buckets import S3, Azure, Bucket
from plait.io.cancel import check_cancelled
from plait.io.file import FileChanged
from plait.io.filesystems import Archive, Changed, Filesystem, Ftp, Http
from plait.io.hub import Hub

T = TypeVar("T")
StorageOptions = Mapping[str, Any] | None

REQUESTS = 64  # in flight at a time
ATTEMPTS = 10
FIRST_WAIT, LONGEST_WAIT = 0.05, 10.0  # seconds; ten attempts span about 25
LONGEST_ASKED_WAIT = 300  # the Hub counts requests over five minutes

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
VERSION = re.compile(r"[?&](version[Ii]d|generation)=.*|#\d+$")  # how S3, Azure and GCS name an object's version
_KINDS: dict[str, type[Filesystem]] = {
    **dict.fromkeys(["s3", "s3a"], S3),
    **dict.fromkeys(["gs", "gcs"], Bucket),
    **dict.fromkeys(["az", "abfs", "abfss"], Azure),
    **dict.fromkeys(["http", "https"], Http),
    **dict.fromkeys(["tar", "zip"], Archive),
    "ftp": Ftp,
    "hf": Hub,
}

# A connection does not survive a fork, so the process id is in the key. The parent's stay here unused:
# collecting one would close the parent's sockets.
_connections: dict[tuple[int, str, bool, str], Filesystem] = {}
_connecting: dict[int, threading.Lock] = {}


class Url(str):
    """A URL with what its text does not say."""

    storage_options: Mapping[str, Any] = {}  # those of the UPath that it was
    commit: str | None = None  # see `pinned`

    def having(self, **fields: Any) -> Url:
        url = Url(self)
        vars(url).update(vars(self), **fields)
        return url


def is_url(path: str) -> bool:
    return ":" in path and bool(_URL.match(path))


def sibling(url: str, text: str) -> str:
    """Another path, with all that `url` says beyond its own text."""
    return Url(text).having(**vars(url)) if isinstance(url, Url) else text


def options_of(url: str, options: StorageOptions) -> dict[str, Any]:
    return {**(url.storage_options if isinstance(url, Url) else {}), **(options or {})}


def path_of(url: str) -> str:
    """The path within the URL's filesystem."""
    import fsspec

    return str(fsspec.core.strip_protocol(next((part for part in url.split("::") if "://" in part), url)))


def commit_of(url: str, options: StorageOptions) -> str | None:
    """The commit at which to read a URL, if its filesystem has commits."""
    if isinstance(url, Url) and url.commit:
        return url.commit
    try:
        return retrying(url, options, lambda filesystem: filesystem.pin(path_of(url)))
    except FileNotFoundError as error:
        raise ConfigError(f"Nothing matches {url}. Check the path.") from error


def pinned(paths: Sequence[str], options: StorageOptions) -> list[str]:
    """The same paths, with those of one repository and revision held to one commit."""
    commits: dict[str, str | None] = {}
    result = list(paths)
    for index, path in enumerate(paths):
        if repository := re.match(r"hf://((datasets|spaces)/)?[^/]+/[^/@]+(@(refs/\w+/)?[^/]+)?(?!.*::)", path):
            if repository[0] not in commits:
                commits[repository[0]] = commit_of(path, options_of(path, options))
            result[index] = (path if isinstance(path, Url) else Url(path)).having(commit=commits[repository[0]])
    return result


def _key(url: str, options: StorageOptions) -> tuple[int, str, bool, str]:
    first, _, chain = url.partition("::")
    server = "/".join(first.split("/")[:3]) if "://" in first else ""
    place = server + chain if "://" in first else url
    return os.getpid(), place, bool(VERSION.search(url)), repr(sorted((options or {}).items()))


def _connected(url: str, options: StorageOptions) -> Filesystem:
    key = _key(url, options)
    with _connecting.setdefault(key[0], threading.Lock()):
        if key not in _connections:
            kind = _KINDS.get(url.partition("://")[0], Filesystem)
            try:
                _connections[key] = (kind if kind is Archive or "::" not in url else Filesystem)(url, options or {})
            except Exception as error:
                if failures.is_mistake(error) and not isinstance(error, PlaitError):
                    raise ConfigError(f"Cannot open {url}: {error}. Check the URL and storage_options.") from error
                raise
        return _connections[key]


def retrying(url: str, options: StorageOptions, action: Callable[[Filesystem], T], name: str | None = None) -> T:
    """Calls `action` with the URL's filesystem, again after each transient failure, up to a limit.

    A missing object raises FileNotFoundError. Anything else raises a PlaitError that names `name` or the URL.
    """
    import tenacity

    def attempt() -> T:
        filesystem = _connected(url, options)
        try:
            with filesystem.turn():
                check_cancelled()
                return action(filesystem)
        except Exception as error:
            key = _key(url, options)
            # A new connection looks its credentials up again.
            is_stale = failures.reply_of(error).code in {*failures.EXPIRED, "InvalidAccessKeyId"}
            if is_stale and _connections.get(key) is filesystem:
                _connections.pop(key, None)
            raise

    def is_transient(state: tenacity.RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        if not isinstance(error, Exception):
            return False
        may_be_rotated = failures.reply_of(error).code == "InvalidAccessKeyId" and state.attempt_number == 1
        return may_be_rotated or failures.is_transient(error)

    def asked_wait(state: tenacity.RetryCallState) -> float:
        reply = failures.reply_of(state.outcome.exception() if state.outcome else None)
        if reply.wait and reply.status == 429:
            warnings.warn(f"{_rate_limited(url)} plait waits for as long as the server asks.", stacklevel=1)
        return min(reply.wait, LONGEST_ASKED_WAIT)

    backoff = tenacity.wait_exponential(FIRST_WAIT, LONGEST_WAIT) + tenacity.wait_random(0, FIRST_WAIT)
    policy = tenacity.Retrying(
        retry=is_transient,
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=lambda state: backoff(state) + asked_wait(state),
        sleep=_sleep,
    )
    name = name or url
    try:
        return policy(attempt)
    except tenacity.RetryError as gave_up:
        last = gave_up.last_attempt.exception()
        advice = f" {_rate_limited(url)}" if failures.reply_of(last).status == 429 else ""
        raise DataError(f"{name} failed {ATTEMPTS} times in a row, last with {last!r}.{advice}") from last
    except PlaitError:
        raise
    except Changed as error:
        raise FileChanged(name) from error
    except Exception as error:
        if failures.is_missing(error):
            raise FileNotFoundError(name) from error
        if failures.is_denial(error) and not failures.is_offline(error):
            raise Denied(f"Access to {name} is denied ({error}). Check the credentials in storage_options.") from error
        raise DataError(f"{name} cannot be reached: {error!r}") from error


class Denied(DataError):
    """The credentials do not allow it."""


def _rate_limited(url: str) -> str:
    token = 'give a token with storage_options={"token": ...}, or ' if url.startswith("hf://") else ""
    return f"The server of {url} limits the rate of requests. To stay clear of that, {token}read a local copy."


def _sleep(seconds: float) -> None:
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, 0.05))
