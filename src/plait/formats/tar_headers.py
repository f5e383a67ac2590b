"""The files and links of a tar, from its headers alone.

Python's tarfile takes a cut or damaged header for the end of the archive, and so would lose rows in silence.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from plait.errors import DataError
from plait.io.file import MIB, File

BLOCK = 512
_REGULAR, _WITHOUT_DATA = b"0\x007", b"123456"  # the latter are links, devices, folders and pipes
_HARD_LINK, _SYMBOLIC_LINK = b"1", b"2"
_PAX, _LONG_NAME, _LONG_LINK, _SPARSE = b"xX", b"L", b"K", b"S"
_PAX_LENGTH = re.compile(rb"(\d+) ")
_END = re.compile(r"/|\Z")  # of a folder's name
_PIECE = 4 * MIB
_MOST_HOPS = 40  # from link to link, as in Linux


class Member(NamedTuple):
    name: str
    offset: int  # of its data
    size: int
    target: str | None = None  # of a link, from the root of the tar
    is_hard: bool = False


def is_header(block: bytes) -> bool:
    """Whether its checksum is right. That counts its own eight bytes as spaces."""
    stated = block[148:156].strip(b" \0")
    return len(block) == BLOCK and stated.lstrip(b"0") == b"%o" % (sum(block) - sum(block[148:156]) + 256)


def members(file: File, on_header: Callable[[bytes], object]) -> Iterator[Member]:
    reader, offset, where = _Reader(file), 0, "at its start"
    extended: dict[bytes, bytes] = {}  # what earlier headers said of the next member
    try:
        while (header := reader.read(offset)) != bytes(BLOCK):
            on_header(header)
            if not is_header(header):
                raise ValueError
            kind, size, offset = header[156:157], _number(header[124:136]), offset + BLOCK
            if kind in _PAX:
                extended |= _pax_records(reader.read(offset, size))
            elif kind in (_LONG_NAME, _LONG_LINK):
                extended[b"path" if kind == _LONG_NAME else b"linkpath"] = _text(reader.read(offset, size))
            elif kind != b"g":  # which describes the whole archive
                name = (extended.get(b"path") or _name(header)).decode()
                size = 0 if kind in _WITHOUT_DATA else int(extended.get(b"size", size))
                if kind == _SPARSE or any(key.startswith(b"GNU.sparse.") for key in extended):
                    raise DataError(f"{file.name} has {name!r} as a sparse file. Write the tar without --sparse.")
                if not 0 <= size <= file.size - offset:
                    where = f"within {name!r}"
                    raise ValueError
                if kind in _REGULAR and not name.endswith("/"):
                    yield Member(name, offset, size)
                elif kind in (_HARD_LINK, _SYMBOLIC_LINK):
                    target = (extended.get(b"linkpath") or _text(header[157:257])).decode(errors="replace")
                    folder = "" if kind == _HARD_LINK else posixpath.dirname(name)
                    target = posixpath.normpath(posixpath.join(folder, target))
                    yield Member(name, offset, 0, target, is_hard=kind == _HARD_LINK)
                extended, where = {}, f"after {name!r}"
            offset += size + -size % BLOCK
        if extended:
            raise ValueError
    except UnicodeDecodeError as error:
        raise DataError(f"{file.name} has a member whose name, {error.object!r}, is not UTF-8. Rename it.") from None
    except DataError:
        raise
    except ValueError:
        other = ' If it is no tar, say what it is with format=, such as format="text".' if offset == 0 else ""
        raise DataError(f"{file.name} is a tar that is cut short or damaged {where}. Copy it again.{other}") from None
    if any(file.read(start, _PIECE).strip(b"\0") for start in range(offset, file.size, _PIECE)):
        raise DataError(
            f"{file.name} goes on after the end of its tar, {where}. Copy it again, or save each tar apart."
        )


def link_contents(found: list[Member]) -> dict[Member, Member | None]:
    """The regular file that each link stands for, or None if the tar lacks it.

    Links to folders are left out, and so is the link to itself that tar writes for a file that it is given twice.
    """
    if all(member.target is None for member in found):
        return {}
    names = [posixpath.normpath(member.name) for member in found]
    named = [(name, member) for name, member in zip(names, found, strict=True) if member.target != name]
    folders = {name[: slash.start()] for name in set(map(posixpath.dirname, names)) for slash in _END.finditer(name)}
    last, so_far, targets = dict(named), dict[str, Member](), dict[Member, Member | None]()
    for name, member in named:
        if member.target is not None and member.target not in folders:
            # A name may come twice. A hard link is to the file that has had it so far, and else to the one that stays.
            targets[member] = (so_far.get(member.target) if member.is_hard else None) or last.get(member.target)
        so_far[name] = member

    def followed(member: Member | None) -> Member | None:
        for _ in range(_MOST_HOPS):
            if member is None or member.target is None:
                return member
            member = targets.get(member)
        return None

    return {link: followed(target) for link, target in targets.items()}


class _Reader:
    """Each header says where the next one is. A request for each would take far longer than reading through small
    members, so only a local file is read header by header."""

    def __init__(self, file: File) -> None:
        self._file, self._start, self._data = file, 0, b""

    def read(self, offset: int, length: int = BLOCK) -> bytes:
        if not 0 <= length <= _PIECE:
            raise ValueError
        if (beyond := offset + length - self._start - len(self._data)) > 0:
            ahead = 0 if self._file.mappable else _PIECE if beyond < _PIECE else 8 * BLOCK
            self._start, self._data = offset, self._file.read(offset, max(length, ahead))
            if self._file.on_progress:
                self._file.on_progress(offset)
        return self._data[offset - self._start : offset - self._start + length]


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    folder = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""  # GNU's format has times there
    return folder + b"/" + _text(header[:100]) if folder else _text(header[:100])


def _number(field: bytes) -> int:
    """Octal text or, after a byte of 128, binary."""
    if field[0] == 128:
        return int.from_bytes(field[1:], "big")
    if (number := int(_text(field).strip() or b"0", 8)) < 0:
        raise ValueError
    return number


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is b"<its length> <key>=<value>\\n"."""
    records, start = {}, 0
    while start < len(data):
        length = _PAX_LENGTH.match(data, start)
        if not length or (stop := start + int(length[1])) <= length.end() or data[stop - 1 : stop] != b"\n":
            raise ValueError
        key, _, value = data[length.end() : stop - 1].partition(b"=")
        records[key], start = value, stop
    return records
