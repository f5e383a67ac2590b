"""Writing a local file that the user has named."""

from __future__ import annotations

import errno
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def write_whole(path: str | os.PathLike[str], chunks: Iterable[bytes]) -> None:
    """Replaces a file whole or not at all, or raises OSError. A link stays, and its target is replaced."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # renaming would do away with a pipe or a device
        raise OSError(errno.EINVAL, "Is a folder" if target.is_dir() else "Not a regular file", os.fspath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        draft.replace(target)
    except OSError as error:
        error.filename = os.fspath(path)  # the draft's name would tell the user nothing
        raise
    finally:
        with suppress(OSError):
            draft.unlink()
