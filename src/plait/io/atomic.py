"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import errno
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFTS = f".{'[0-9a-f]' * 32}.part"  # a glob for the names that `draft_in` gives


def draft_in(folder: str | Path) -> Path:
    return Path(folder, f".{uuid.uuid4().hex}.part")


@contextmanager
def atomic_write(draft: Path, target: str | Path, upload: Callable[[str, str], None] | None = None) -> Iterator[Path]:
    """Yields `draft` to be written, and renames or uploads it to `target` if the block ends well. No draft is left."""
    try:
        yield draft
        (upload or os.replace)(str(draft), str(target))
    finally:
        discard(draft)


def write_whole(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    """Replaces a local file that the user named, or raises OSError. A link stays, and its target is replaced."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # renaming would do away with a pipe or a device
        raise OSError(errno.EINVAL, "Is a folder" if target.is_dir() else "Not a regular file", os.fspath(path))
    try:
        with atomic_write(draft_in(target.parent), target) as draft, draft.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
    except OSError as error:
        error.filename = os.fspath(path)  # the draft's name would tell the user nothing
        raise


def discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
