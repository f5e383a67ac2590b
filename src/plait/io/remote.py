"""Reaching a URL: one connection for each server, and calls that are tried again.

A URL's *name* has no password and no signature, and is all that the layers above see. Its *address* is what the user
wrote. That travels among the storage options, like any other credential, and only a store puts the two together.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from plait.errors import ConfigError, DataError, PlaitError, warn
from plait.io import failures
from plait.io.buckets import S3, Azure, Gcs
from plait.io.cancel import check_cancelled
from plait.io.file import FileChanged
from plait.io.filesystems import Archive, Changed, Filesystem, Ftp, Http
from plait.io.hub import Hub
from plait.redact import chain_of, masked, split_url, url_name

T = TypeVar("T")
StorageOptions = Mapping[str, Any] | None

REQUESTS = 64  # in flight at a time
ATTEMPTS = 10
FIRST_WAIT, LONGEST_WAIT = 0.05, 10.0  # seconds; ten attempts span about 25
LONGEST_ASKED_WAIT = 300  # the Hub counts requests over five minutes

_ADDRESS = "plait_address"  # the storage option that holds a URL's name and address
_VARIABLES = ("AWS_", "AZURE_", "GCS", "GOOGLE_", "HF_", "HUGGING_")  # where the libraries look for credentials
_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
VERSION = re.compile(r"[?&](version[Ii]d|generation)=.*|#\d+$")  # how S3, Azure and GCS name an object's version
_KINDS: dict[str, type[Filesystem]] = {
    **dict.fromkeys(["s3", "s3a"], S3),
    **dict.fromkeys(["gs", "gcs"], Gcs),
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

    storage_options: Mapping[str, Any] = {}  # those of the UPath that it was, and its address
    commit: str | None = None  # see `pinned`

    def having(self, **fields: Any) -> Url:
        url = Url(self)
        vars(url).update(vars(self), **fields)
        return url


def is_url(path: str) -> bool:
    return ":" in path and bool(_URL.match(path))


def named(url: str, options: StorageOptions = None) -> str:
    """The name of a URL that the user gave. It brings these options with it, and its address."""
    if (name := url_name(url)) != url:
        options = {**(options or {}), _ADDRESS: (name, url)}
    return Url(name).having(storage_options=dict(options)) if options else url


def sibling(url: str, text: str) -> str:
    """Another path, with all that `url` says beyond its own text."""
    if not isinstance(url, Url):
        return named(text)
    other = named(address_of(text, url.storage_options), url.storage_options)
    return Url(other).having(storage_options=options_of(other, None), commit=url.commit)


def options_of(url: str, options: StorageOptions) -> dict[str, Any]:
    own = url.storage_options if isinstance(url, Url) else {}
    return {**own, **(options or {})} | ({_ADDRESS: own[_ADDRESS]} if _ADDRESS in own else {})


def address_of(url: str, options: StorageOptions = None) -> str:
    """A URL with its secrets. One that was made from a name, such as a file in its folder, gets that name's."""
    name, address = options_of(url, options).get(_ADDRESS, (url, url))
    if url == name:
        return str(address)
    by_server = {each.server: each for each in map(split_url, chain_of(address)) if each.server}

    def with_secrets(part: str) -> str:
        if not (given := by_server.get((own := split_url(part)).server)):
            return part
        start, mark, fragment = part.partition("#")
        query = ("&" if "?" in start else "?") + "&".join(given.parameters)
        query = query if given.parameters and not own.parameters else ""  # a link may be signed itself
        return start.replace("://", f"://{'' if own.login else given.login}", 1) + query + mark + fragment

    return "::".join(map(with_secrets, chain_of(url)))


def reached(url: str, options: StorageOptions) -> tuple[str, dict[str, Any]]:
    """The address and the options to connect with."""
    return address_of(url, options), {key: each for key, each in options_of(url, options).items() if key != _ADDRESS}


def path_of(url: str) -> str:
    """The path within the URL's filesystem."""
    import fsspec

    return str(fsspec.core.strip_protocol(next((part for part in url.split("::") if "://" in part), url)))


def commit_of(url: str, options: StorageOptions) -> str | None:
    """The commit at which to read a URL, if its filesystem has commits."""
    if isinstance(url, Url) and url.commit:
        return url.commit
    try:
        address, options = reached(url, options)
        return retrying(address, options, lambda filesystem: filesystem.pin(path_of(address)))
    except FileNotFoundError as error:
        raise ConfigError(f"Nothing matches {url}. Check the path.") from error


def pinned(paths: Sequence[str], options: StorageOptions) -> list[str]:
    """The same paths, each with a name of its own, and those of one repository and revision held to one commit."""
    commits: dict[str, str | None] = {}
    result = _told_apart(paths)
    for index, path in enumerate(paths):
        if repository := re.match(r"hf://((datasets|spaces)/)?[^/]+/[^/@]+(@(refs/\w+/)?[^/]+)?(?!.*::)", path):
            if repository[0] not in commits:
                commits[repository[0]] = commit_of(path, options)
            result[index] = (path if isinstance(path, Url) else Url(path)).having(commit=commits[repository[0]])
    return result


def _told_apart(paths: Sequence[str]) -> list[str]:
    """Addresses that differ only in their secrets may be those of different files. Their names get #1, #2 and so on."""
    addresses: dict[str, dict[str, int]] = {path: {} for path in paths if isinstance(path, Url)}
    for path in filter(addresses.__contains__, paths):
        addresses[path].setdefault(address_of(path), len(addresses[path]) + 1)

    def numbered(path: str) -> Url:
        address = address_of(path)
        name = f"{path}#{addresses[path][address]}"
        return Url(name).having(storage_options={**options_of(path, None), _ADDRESS: (name, address)})

    return [numbered(path) if len(addresses.get(path, ())) > 1 else path for path in paths]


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
                    cause = _in_words(error, url, options)
                    raise ConfigError(
                        f"Cannot open {url_name(url)}: {cause}. Check the URL and storage_options."
                    ) from None
                raise
        return _connections[key]


def retrying(url: str, options: StorageOptions, action: Callable[[Filesystem], T], name: str | None = None) -> T:
    """Calls `action` with the URL's filesystem, again after each transient failure, up to a limit.

    `url` is an address. A missing object raises FileNotFoundError, and anything else a PlaitError that names `name` or
    the URL. Neither leads back to the library's exception, which may hold the address and the request's headers.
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
            warn(f"{_rate_limited(url)} plait waits for as long as the server asks.")
        return min(reply.wait, LONGEST_ASKED_WAIT)

    backoff = tenacity.wait_exponential(FIRST_WAIT, LONGEST_WAIT) + tenacity.wait_random(0, FIRST_WAIT)
    policy = tenacity.Retrying(
        retry=is_transient,
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=lambda state: backoff(state) + asked_wait(state),
        sleep=_sleep,
    )
    try:
        return policy(attempt)
    except Exception as error:
        failure = _explained(error, name or url_name(url), url, options)
    failure.__cause__ = failure.__context__ = None
    raise failure


def _explained(error: Exception, name: str, url: str, options: StorageOptions) -> Exception:
    import tenacity

    if isinstance(error, tenacity.RetryError):
        last = error.last_attempt.exception()
        advice = f" {_rate_limited(url)}" if failures.reply_of(last).status == 429 else ""
        return DataError(f"{name} failed {ATTEMPTS} times in a row, last with {_in_words(last, url, options)}.{advice}")
    if isinstance(error, PlaitError):
        return error
    if isinstance(error, Changed):
        return FileChanged(name)
    if failures.is_missing(error):
        return FileNotFoundError(name)
    cause = _in_words(error, url, options)
    if failures.is_denial(error) and not failures.is_offline(error):
        where = "storage_options" if url_name(url) == url else "the URL, which may have expired"
        return Denied(f"Access to {name} is denied ({cause}). Check the credentials in {where}.")
    return DataError(f"{name} cannot be reached: {cause}")


def _in_words(error: BaseException | None, url: str, options: StorageOptions) -> str:
    import fsspec

    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    return f"{type(error).__name__}: {masked(str(error), [url, options, fsspec.config.conf, variables])}"


class Denied(DataError):
    """The credentials do not allow it."""


def _rate_limited(url: str) -> str:
    token = 'give a token with storage_options={"token": ...}, or ' if url.startswith("hf://") else ""
    return (
        f"The server of {url_name(url)} limits the rate of requests. To stay clear of that, {token}read a local copy."
    )


def _sleep(seconds: float) -> None:
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        check_cancelled()
        time.sleep(min(left, 0.05))
