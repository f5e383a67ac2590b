"""Tar shards and folders of media files. Their content is random, since reading decodes no picture."""

import io
import random
import tarfile
from pathlib import Path

from support.files import write


def tar(members, format=tarfile.PAX_FORMAT):
    """From (name, bytes) pairs. A TarInfo stands for a member without data."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return out.getvalue()


def picture(number, size=40):
    return b"\xff\xd8\xff" + random.Random(number).randbytes(size - 3)


def shards(folder, count=3, samples=20, size=40):
    """Writes them with webdataset's own writer, and gives their rows."""
    from webdataset import TarWriter

    Path(folder).mkdir(parents=True, exist_ok=True)
    rows = [{"__key__": f"{n:06}", "cls": n, "jpg": picture(n, size)} for n in range(count * samples)]
    for shard in range(count):
        with open(f"{folder}/s-{shard:03}.tar", "wb") as file, TarWriter(file) as writer:
            for row in rows[shard * samples : (shard + 1) * samples]:
                writer.write(row)
    return rows


def pictures(folder, names, size=40):
    """Writes them, and gives each one's cell."""
    cells = [{"bytes": picture(number, size), "path": name} for number, name in enumerate(names)]
    for cell in cells:
        write(Path(folder, cell["path"]), cell["bytes"])
    return cells


def classes(folder, count=60, size=40):
    """Three folders of pictures, and their rows."""
    names = [f"{'abc'[3 * number // count]}/{number}.jpg" for number in range(count)]
    return [{"image": cell, "label": "abc".index(cell["path"][0])} for cell in pictures(folder, names, size)]


def bytes_read(monkeypatch):
    """The length of each read of a local file from now on."""
    from plait.io import local

    lengths, read = [], local._read
    monkeypatch.setattr(local, "_read", lambda *given: (lengths.append(len(data := read(*given))), data)[1])
    return lengths
