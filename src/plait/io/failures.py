"""What the storage libraries' exceptions mean. Each library has its own, and plait imports none of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from plait.errors import PlaitError

_PERMANENT = (FileNotFoundError, IsADirectoryError, NotADirectoryError, NotImplementedError)
_UNPACKERS = ("zipfile", "tarfile", "gzip", "zlib")  # the modules whose errors mean a damaged archive
_MISTAKES = (PlaitError, ValueError, TypeError, LookupError, AttributeError, ImportError, MemoryError)
_MISCONFIGURED = {
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"),  # botocore
    *("DefaultCredentialsError", "NonRetryableError"),  # gcsfs
    *("ClientAuthenticationError", "CredentialUnavailableError"),  # adlfs
    *("LocalTokenNotFoundError", "OfflineModeIsEnabled"),  # huggingface_hub
}
EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}  # S3's codes


class Reply(NamedTuple):
    """What a server answered. The status is 0 if it did not."""

    status: int = 0
    code: str | None = None  # S3's name for the error
    headers: Mapping[str, str] = {}

    @property
    def wait(self) -> int:
        """The seconds for which the server asks to be left alone. The Hub says them in RateLimit."""
        reset = re.search(r"\br=0\s*;\s*t=(\d+)", self.headers.get("RateLimit", ""))
        seconds = reset[1] if reset else self.headers.get("Retry-After", "")
        return int(seconds) if seconds.isdecimal() else 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def reply_of(error: BaseException | None) -> Reply:
    for each in _causes(error):
        response: Any = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") or 0
            return Reply(status, response.get("Error", {}).get("Code"))
        for holder, name in (response, "status_code"), (each, "status"):  # huggingface_hub and adlfs; aiohttp
            if isinstance(status := getattr(holder, name, None), int):
                return Reply(status, None, getattr(holder, "headers", None) or {})
        if type(each).__name__ == "HttpError" and isinstance(status := getattr(each, "code", None), int):  # gcsfs
            return Reply(status)
        if isinstance(each, OSError) and str(each).startswith("Forbidden: "):  # gcsfs keeps no more of a 403
            return Reply(403)
    return Reply()


def is_mistake(error: BaseException) -> bool:
    """Whether the URL or the options are wrong."""
    return isinstance(error, _MISTAKES) or type(error).__name__ in _MISCONFIGURED


def is_denial(error: BaseException) -> bool:
    if reply_of(error).status in (401, 403):
        return True
    return isinstance(error, PermissionError) or type(error).__name__ in {*_MISCONFIGURED, "error_perm"}  # ftplib


def is_offline(error: BaseException) -> bool:
    """Whether HF_HUB_OFFLINE forbids the request. The error's own text says what to do."""
    return type(error).__name__ == "OfflineModeIsEnabled"


def is_missing(error: BaseException) -> bool:
    status = reply_of(error).status
    return status == 404 or (isinstance(error, FileNotFoundError) and not status)


def is_transient(error: BaseException) -> bool:
    status, code, _ = reply_of(error)
    if status >= 400:
        return status in (408, 429) or status >= 500 or code == "RequestTimeout" or code in EXPIRED
    if isinstance(error, _PERMANENT) or type(error).__module__ in _UNPACKERS:
        return False
    return not (is_mistake(error) or is_denial(error))
