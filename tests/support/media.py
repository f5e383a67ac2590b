"""Small pictures and recordings, as files' bytes."""

import io
import subprocess
import sys

import numpy as np
import soundfile
from PIL import Image


def pixels(height=24, width=32, seed=0):
    """Smooth, so that JPEG keeps them well, and unlike their own turns and mirror images."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return np.asarray(Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def flat(number, height=6, width=8):
    """A picture whose every pixel says a number below 65,536."""
    return encoded(np.full((height, width, 3), (number // 256, number % 256, 0), np.uint8))


def number_in(picture):
    return 256 * int(picture[0][0][0]) + int(picture[0][0][1])


def tone(seconds=0.1, rate=8000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def recorded(samples, rate=8000, format="WAV", **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format, **options)
    return file.getvalue()


def run_with_room(setup, code, megabytes, cwd):
    """What `code` prints in a process that may take only so much more memory than it has after `setup`."""
    script = f"""{setup}
import resource
used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + {megabytes} * 2**20, resource.RLIM_INFINITY))
{code}"""
    done = subprocess.run([sys.executable, "-c", script], cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
