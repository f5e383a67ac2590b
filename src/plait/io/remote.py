"""Files behind fsspec: connections, retries, and reads that fail if the object has changed."""

from __future__ import annotations

import os
import re
import threading
import uuid
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from plait.errors import ConfigError, DataError, PlaitError, import_extra
from plait.io.cancel import check_cancelled
from plait.io.file import KIB, MIB, TAIL_BYTES, File, FileChanged

T = TypeVar("T")
StorageOptions = Mapping[str, Any] | None

REQUESTS = 64  # in flight at a time
ATTEMPTS = 10
FIRST_WAIT, LONGEST_WAIT = 0.05, 10.0  # seconds; ten attempts span about 25

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
# The keys under which filesystems give a file's version, the most reliable first: hashes, then times.
_CONTENT_VERSIONS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "sha", "CRC")
_VERSIONS = (*_CONTENT_VERSIONS, "mtime", "LastModified", "Last-Modified", "last_modified", "modify", "created")
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
_MISTAKES = (PlaitError, ValueError, TypeError, LookupError, AttributeError, ImportError, MemoryError)
_MISCONFIGURED = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}

# A connection does not survive a fork, so the process id is in the key. The parent's stay here unused:
# collecting one would close the parent's sockets.
_connections: dict[tuple[int, str, str], Any] = {}
_connecting: dict[int, threading.Lock] = {}


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def _key(url: str, options: StorageOptions) -> tuple[int, str, str]:
    first, _, chain = url.partition("::")
    server = "/".join(first.split("/")[:3]) if "://" in first else ""
    return os.getpid(), server + chain if "://" in first else url, repr(sorted((options or {}).items()))


def filesystem(url: str, options: StorageOptions = None) -> tuple[Any, str]:
    """The fsspec filesystem of a path or URL, and the path within it. Call it again after a fork.

    It lists afresh each time and leaves retries to `retrying`.
    """
    key = _key(url, options)
    with _connecting.setdefault(key[0], threading.Lock()):
        if key not in _connections:
            _connections[key] = _connect(url, dict(options or {}))
        fs = _connections[key]
    inner = next((part for part in url.split("::") if "://" in part), url)
    return fs, fs._strip_protocol(inner)


def _connect(url: str, options: dict[str, Any]) -> Any:
    import fsspec

    is_s3 = url.startswith(("s3://", "s3a://"))
    if is_s3:
        import_extra("s3fs", "s3")
        defaults = {"max_pool_connections": 2 * REQUESTS, "retries": {"total_max_attempts": 1}}
        # botocore would otherwise compose its user agent and check its arguments for every request.
        defaults |= {"user_agent": "plait", "parameter_validation": False}
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs") or {}
        options["config_kwargs"] = {**defaults, **configured, **(options.get("config_kwargs") or {})}
    if "::" not in url:
        options = {"skip_instance_cache": True, "use_listings_cache": False, **options}
    try:
        fs = fsspec.core.url_to_fs(url, **options)[0]
        if is_s3:
            fs.retries = 1
            fs.connect()
    except Exception as error:
        if isinstance(error, _MISTAKES) or type(error).__name__ in _MISCONFIGURED:
            raise ConfigError(f"Cannot open {url}: {error}. Check the URL and storage_options.") from error
        raise
    return fs


def retrying(url: str, options: StorageOptions, action: Callable[[Any], T], name: str | None = None) -> T:
    """Calls `action` with the URL's filesystem, again after each transient failure, up to a limit.

    A missing object raises FileNotFoundError. Anything else raises a PlaitError that names `name` or the URL.
    """
    import tenacity

    def attempt() -> T:
        check_cancelled()
        fs = filesystem(url, options)[0]
        try:
            return action(fs)
        except Exception as error:
            # A new connection looks its credentials up again.
            if _reply(error)[1] in {*_EXPIRED, "InvalidAccessKeyId"} and _connections.get(key) is fs:
                _connections.pop(key, None)
            raise

    def is_transient(state: tenacity.RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        if not isinstance(error, Exception):
            return False
        status, code = _reply(error)
        if code in _EXPIRED or (code == "InvalidAccessKeyId" and state.attempt_number == 1):
            return True
        if status >= 400:
            return status in (408, 429) or status >= 500 or code == "RequestTimeout"
        return not (isinstance(_root(error), _PERMANENT + _MISTAKES) or type(error).__name__ in _MISCONFIGURED)

    key = _key(url, options)
    policy = tenacity.Retrying(
        retry=is_transient,
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(FIRST_WAIT, LONGEST_WAIT) + tenacity.wait_random(0, FIRST_WAIT),
    )
    try:
        return policy(attempt)
    except tenacity.RetryError as gave_up:
        last = gave_up.last_attempt.exception()
        raise DataError(f"{name or url} failed {ATTEMPTS} times in a row, last with {last!r}.") from last
    except PlaitError:
        raise
    except Exception as error:
        status = _reply(error)[0]
        if status == 404 or (isinstance(error, FileNotFoundError) and not status):
            raise FileNotFoundError(name or url) from error
        if status in (401, 403) or isinstance(error, PermissionError) or type(error).__name__ in _MISCONFIGURED:
            raise DataError(
                f"Access to {name or url} is denied ({error}). Check the credentials in storage_options."
            ) from error
        raise DataError(f"{name or url} cannot be reached: {error!r}") from error


def _root(error: BaseException) -> BaseException:
    """fsspec's HTTP filesystem calls every failure, a refused connection too, a missing file."""
    cause = error.__cause__
    return cause if isinstance(error, FileNotFoundError) and isinstance(cause, OSError) else error


def _reply(error: BaseException | None) -> tuple[int, str | None]:
    """The HTTP status and S3's error code behind an error, where there are any."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0
            return status, response.get("Error", {}).get("Code")
        if isinstance(status := getattr(error, "status", None), int):
            return status, None
        error = error.__cause__
    return 0, None


def _versions(info: Mapping[str, Any]) -> dict[str, Any]:
    """A listing and `info` may give different keys, and a time as a number or a datetime."""
    values = {key: info[key] for key in _VERSIONS if info.get(key)}
    return {key: each.timestamp() if isinstance(each, datetime) else each for key, each in values.items()}


class RemoteFile(File):
    remote = True
    chunk_bytes = 8 * MIB

    def __init__(self, name: str, root: str, options: StorageOptions, info: Mapping[str, Any]) -> None:
        """`root` is any URL on the same filesystem, and `info` is the file's entry in a listing."""
        if info.get("size") is None:
            raise DataError(f"The server does not say how long {name} is. Download it, and read the copy.")
        self.name = self.url = name
        self.size, self._path, self._root, self._options = int(info["size"]), info["name"], root, options
        self._etag = info.get("ETag") if root.startswith(("s3://", "s3a://")) and "::" not in root else None
        self._version = dict(list(_versions(info).items())[:1], size=self.size)
        # With no version to go by, no cached catalog can be trusted.
        self.stamp = repr(self._version) if len(self._version) > 1 else uuid.uuid4().hex

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        if end <= offset:
            return b""
        if self._kept is None:
            return self._fetch(offset, end)
        for start, data in self._kept:
            if start <= offset and end <= start + len(data):
                return data[offset - start : end - start]
        # The first two reads of a scan are the head and the tail; for a small file, both at once.
        start, stop = (0, self.size) if self.size <= TAIL_BYTES + 16 * KIB else (offset, end)
        data = self._fetch(start, stop)
        if len(self._kept) < 3 and len(data) <= 2 * TAIL_BYTES:
            self._kept.append((start, data))
        return data[offset - start : end - start]

    def _fetch(self, start: int, end: int) -> bytes:
        try:
            return retrying(self._root, self._options, partial(self._request, start, end), self.name)
        except FileNotFoundError as error:
            raise DataError(f"{self.name} is no longer there. Restore it, or call read() again.") from error

    def _request(self, start: int, end: int, fs: Any) -> bytes:
        if self._etag:
            from fsspec.asyn import sync

            data = sync(fs.loop, self._get_object, fs, start, end)
        else:
            data = fs.cat_file(self._path, start=start, end=end)
            info = fs.info(self._path)
            now = {**_versions(info), "size": info["size"]}
            if any(now.get(key, value) != value for key, value in self._version.items()):
                raise FileChanged(self.name)
        if len(data) == self.size:  # a server that ignores ranges sends everything
            return bytes(data[start:end])
        if len(data) != end - start:
            raise ConnectionError(f"{len(data):,} bytes came in place of {end - start:,}")
        return bytes(data)

    async def _get_object(self, fs: Any, start: int, end: int) -> Any:
        """`cat_file` hides the reply's ETag, and asking for it apart would double the requests."""
        bucket, key, version = fs.split_path(self._path)
        extra = {"VersionId": version} if version else {}
        try:
            reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}", **extra)
        except OSError as error:
            if _reply(error)[0] == 416:  # it has shrunk
                raise FileChanged(self.name) from error
            raise
        try:
            if str(reply.get("ETag", self._etag)).strip('"') != str(self._etag).strip('"'):
                raise FileChanged(self.name)
            return await reply["Body"].read()
        finally:
            reply["Body"].close()
