"""Steps for recipes, which the tests pass to --import."""

import os
import signal
from pathlib import Path

import pyarrow as pa

os.environ.setdefault("COMMAND_PID", str(os.getpid()))  # local workers inherit it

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


@plait.register_format
class Fatal(plait.Format):
    """Notes every file that is scanned, and kills the command at file 140, once."""

    name, suffixes = "fatal", (".fatal",)

    def read(self, file):
        number = int(file.read())
        with open("rows", "a") as log:
            print(number, file=log)
        if number == 140 and not os.path.exists("killed"):
            Path("killed").touch()
            os.kill(int(os.environ["COMMAND_PID"]), signal.SIGKILL)
        yield pa.table({"id": [number]})
