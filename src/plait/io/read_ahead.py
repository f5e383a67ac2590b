"""A remote file for a decoder that seeks, and reads a little at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from plait.io.file import KIB, MIB, File, FileStream

T = TypeVar("T")

_LEAST, _MOST = 8 * KIB, 4 * MIB


class ReadAhead(FileStream):
    """Fetches no byte twice. Requests start small after each seek, and double while the reading goes straight on.

    A library in C cannot pass on the exception of a read. So a failed read gives no bytes, and `close` raises.
    """

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.size = file.size
        self._held: dict[int, bytes] = {}  # by offset
        self._ahead, self._reached = _LEAST, -1
        self._missed: list[tuple[int, int]] | None = None  # a list for as long as nothing may be fetched
        self._error: BaseException | None = None

    def expect(self, start: int, size: int) -> None:
        """Fetches these bytes now, in as few requests as can be."""
        self._gather(start, start + size)
        self._reached = -1

    def without_waiting(self, action: Callable[[], T]) -> T:
        """For an action that holds a lock. It is repeated until all that it reads has been fetched beforehand."""
        while True:
            missed = self._missed = []
            try:
                result = action()
            finally:
                self._missed = None
            if not missed:
                return result
            self._fetch(*missed[0])

    def read(self, size: int = -1) -> bytes:
        data = self._gather(self._position, self.size if size < 0 else self._position + size)
        self._position += len(data)
        return data

    def close(self) -> None:
        super().close()
        error, self._error = self._error, None
        if error:
            raise error

    def _gather(self, at: int, stop: int) -> bytes:
        pieces, stop = [], min(stop, self.size)
        while 0 <= at < stop and not self._error:
            start = max((each for each in self._held if each <= at), default=0)
            if piece := self._held.get(start, b"")[at - start : stop - start]:
                pieces.append(piece)
                at += len(piece)
            elif self._missed is not None:
                self._missed.append((at, stop - at))
                break
            else:
                self._fetch(at, stop - at)
        return b"".join(pieces)

    def _fetch(self, at: int, size: int) -> None:
        self._ahead = min(2 * self._ahead, _MOST) if at == self._reached else _LEAST
        self._reached = min([at + max(size, self._ahead), *(each for each in self._held if each > at)])
        try:
            self._held[at] = self._file.read(at, self._reached - at)
        except BaseException as error:
            self._error = error
