"""What plait may show or store of users' text: no password or signature, and nothing that a terminal acts on.

URLs of one `read` that differ only in their secrets stay different files, named `...#1`, `...#2` and so on. An error
quotes a storage library's words without the secrets, and has no `__cause__`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

# Control characters, line breaks, the marks that reorder text, and halves of surrogate pairs.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# How the name of a secret ends, whether it is a query's parameter, a storage option or a variable.
_SECRET_NAME = (
    "(token|secret|password|passwd|pwd|pass|passphrase|auth|authorization|credentials?|key|cookies?|jwt|sas|bearer"
    "|(key|secret|session|sess)[_-]?id|(access|auth|authorization|pass|security)[_-]?code|ticket|assertion"
    "|connection_string|hmac|sig|signature)_*"
)
_SECRET = re.compile(_SECRET_NAME + "$", re.IGNORECASE)
# A key of Azure Functions, or a grant of OAuth. A short code, such as en-US, only chooses a file.
_SECRET_CODE = re.compile("code=.{6,}", re.IGNORECASE)
_SIGNATURE = re.compile("(hmac|sig|signature)$", re.IGNORECASE)
# The parameters that are renewed with a signature: those of S3, GCS, OSS and CloudFront, and those of Azure's `sig`.
_RENEWED = re.compile("x-(amz|goog|oss)-.*|googleaccessid|key-pair-id|policy|expires", re.IGNORECASE)
_RENEWED_IN_SAS = re.compile("s([eiprstv]|ip|pr|rt|dd|es|cid|[ad]?uoid|aoid|k([estv]|oid|tid))")
_TEMPLATE = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")  # braces that stand for several files

# The second form of a login has a password with a slash in it. No port looks so. A `Path` makes one slash of two.
_URL = re.compile(
    r"(?P<scheme>[\w+.-]{2,}://?)(?P<login>[^/?#]*@|[^/?#:@\[]*:(?!\d*[/?#])[^@]*@)?"
    r"(?P<host>[^/?#]*)(?P<path>[^?#]*)(\?(?P<query>[^#]*))?(?P<fragment>.*)",
    re.DOTALL,
)
_URL_IN_TEXT = re.compile(r"""(?<![\w+.-])[\w+.-]+:/[^\s'"<>]+(?<![.,:;)])""")
_SECRET_IN_REPR = re.compile(rf"({_SECRET_NAME}': )('[^']*'?|[^,}}]*)", re.IGNORECASE)


class Split(NamedTuple):
    """A URL that is no chain, and its secrets."""

    name: str  # the URL without them
    server: str = ""  # its scheme and host
    login: str = ""  # with its @
    parameters: tuple[str, ...] = ()  # each as name=value

    @property
    def is_signed(self) -> bool:
        return any(_SIGNATURE.search(each.partition("=")[0]) for each in self.parameters)


def split_url(url: str) -> Split:
    if not (found := _URL.fullmatch(url)):
        return Split(url)
    scheme, login, host, path, query, fragment = found.group("scheme", "login", "host", "path", "query", "fragment")
    if login and ":" not in login and not scheme.lower().startswith("http"):  # a user, or Azure's container@account
        login, host = "", login + host
    pairs = {each: unquote(each.partition("=")[0]) for each in query.split("&")} if query else {}
    single = {each: name for each, name in pairs.items() if not _TEMPLATE.search(each)}
    secret = {name for each, name in single.items() if _SECRET.search(name) or _SECRET_CODE.match(each)}
    if secret:
        secret |= set(filter(_RENEWED.fullmatch, pairs.values()))
        secret |= set(filter(_RENEWED_IN_SAS.fullmatch, pairs.values())) if "sig" in secret else set()
        query = "&".join(each for each, name in pairs.items() if name not in secret) or None
    name = f"{scheme}{host}{path}{'' if query is None else '?' + query}{fragment}"
    return Split(name, scheme + host, login or "", tuple(each for each, name in pairs.items() if name in secret))


def chain_of(url: str) -> list[str]:
    """The URLs that `::` joins. A server's comes last, and may have `::` in its password or its IPv6 address."""
    first, *last = re.split("(?:^|::)(?=(?:https?|s?ftp):/)", url, maxsplit=1)
    return [*first.split("::"), *last] if first else [url]


def url_name(url: str) -> str:
    """A URL or a chain of them, as people and stores know it. It stays the same when a signature is renewed."""
    return "::".join(split_url(part).name for part in chain_of(url)) if "@" in url or "?" in url else url


def visible(text: object) -> str:
    """The text on one line, with every character that a terminal would act on written as its escape code."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def message_line(text: object) -> str:
    """A line of an error or a warning. It may quote an argument as it was given, or another library's words."""
    text = _URL_IN_TEXT.sub(lambda match: url_name(match[0]), str(text))
    return visible(_SECRET_IN_REPR.sub(r"\1...", text) if "storage_options'" in text else text)


def redacted(value: Any, in_options: bool = False) -> Any:
    """Plain data without the secrets of its URLs and of its `storage_options`."""
    if isinstance(value, Mapping):
        return {
            redacted(key): redacted(each, in_options or key == "storage_options")
            for key, each in value.items()
            if not (in_options and _is_secret(key))
        }
    if isinstance(value, list):
        return [redacted(each, in_options) for each in value]
    return url_name(value) if isinstance(value, str) else value


def masked(text: str, settings: object) -> str:
    """A library's message without the secrets in `settings`: URLs and options, in any nesting.

    A library may quote a part of a secret, or encode it anew, so each of its pieces is looked for.
    """
    secrets = {form for each in _secrets(settings) for form in (each, unquote(each))}
    pieces = {piece for each in secrets for piece in re.findall(r"""[^\s/?#@:;&=+%\\'"]+""", each)}
    text = message_line(text)
    for piece in sorted(pieces, key=len, reverse=True):
        text = re.sub(re.escape(piece) if len(piece) > 5 else rf"(?<!\w){re.escape(piece)}(?!\w)", "***", text)
    return text


def _is_secret(option: object) -> bool:
    return option == "headers" or bool(_SECRET.search(str(option)))


def _secrets(value: object, is_secret: bool = False) -> Iterable[str]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _secrets(each, is_secret or _is_secret(key))
            if each is None and isinstance(key, str):  # YAML reads {secret:abc} as one key
                yield key.partition(":")[2]
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _secrets(each, is_secret)
    elif is_secret and isinstance(value, str | bytes):
        yield value if isinstance(value, str) else value.decode(errors="replace")
    elif isinstance(value, str):
        for part in map(split_url, chain_of(value)):
            yield part.login.partition(":")[2] or part.login
            yield from _secrets(dict(each.partition("=")[::2] for each in part.parameters))
            yield from (each.partition("=")[2] for each in part.parameters if _SECRET_CODE.match(each))
