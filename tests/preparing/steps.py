"""Steps for recipes, which the tests pass to --import."""

import os
import signal
from pathlib import Path

import plait


@plait.register
def watched(dataset, folder: Path, fatal_row=-1, victim="worker", times=1):
    """Notes every row in a file. At `fatal_row`, it kills its own process or the command, so many times."""
    command = os.getpid()

    def note(row):
        with open(f"{folder}/rows", "a") as log:
            print(row["id"], os.getpid(), file=log)
        if row["id"] == fatal_row and len(list(Path(folder).glob("killed-*"))) < times:
            Path(folder, f"killed-{os.getpid()}").touch()
            os.kill(os.getpid() if victim == "worker" else command, signal.SIGKILL)
        return row

    return dataset.map(note)


@plait.register
def divided(dataset, by):
    return dataset.map(lambda row: {**row, "ratio": 1 / (row["id"] - by)})
