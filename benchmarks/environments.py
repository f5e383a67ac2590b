"""Installs the peers under .bench/envs, and says how a measuring process must be set up."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from benchmarks.job import HOME, ROOT

ENVS = HOME / "envs"
OVERLAYS = (
    "meter",
    "tokenizers-1.0",
    "tokenizers-0.23",
    "photos",
    "mosaic",
)  # not environments, but unpacked beside them

# No library may report home, look for updates or probe a cloud's metadata service.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}
CACHES = {
    "HF_DATASETS_CACHE": HOME / "cache" / "datasets",
    "LITDATA_CACHE_DIR": HOME / "cache" / "litdata",
    "PLAIT_CACHE": HOME / "cache" / "plait",
    "ZEPHON_CATALOG_DIR": HOME / "cache" / "zephon",
}


class InstallError(Exception):
    pass


def python(name):
    """The interpreter of an environment; None is the one that has plait."""
    return sys.executable if name is None else str(ENVS / name / "bin" / "python")


def install(name):
    """Install requirements/NAME.txt, unless that very file is installed already."""
    requirements = ROOT / "benchmarks" / "requirements" / f"{name}.txt"
    folder, log = ENVS / name, ENVS / f"{name}.log"
    stamp = folder / "installed.txt"
    if stamp.exists() and stamp.read_text() == requirements.read_text():
        return
    print(f"Installing {name} (log: {log.relative_to(ROOT)})", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    if name in OVERLAYS:
        folder.mkdir(parents=True)
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder]
    else:
        venv.create(folder, with_pip=True, symlinks=True)
        command = [python(name), "-m", "pip", "install"]
    with log.open("w") as output:
        done = subprocess.run([*command, "--no-compile", "-r", requirements], stdout=output, stderr=output)
    if done.returncode:
        errors = [line for line in log.read_text().splitlines() if line.startswith("ERROR")]
        raise InstallError(f"{name} did not install: {errors[0] if errors else f'see {log}'}")
    stamp.write_text(requirements.read_text())


def enter(tokenizers):
    """Keep this process and its children offline, with their caches in .bench and these tokenizers."""
    os.environ.update(OFFLINE)
    os.environ.update({name: str(folder) for name, folder in CACHES.items()})
    sys.path.append(str(ENVS / "meter"))
    if tokenizers:
        sys.path.insert(0, str(ENVS / f"tokenizers-{tokenizers}"))


def use_plait(source):
    """Make this process and its children import plait from the folder `source`, with a cache of its own."""
    sys.path.insert(0, source)
    os.environ.update(PYTHONPATH=source, PLAIT_CACHE=f"{CACHES['PLAIT_CACHE']}-{Path(source).parent.name}")
