"""Small pictures and recordings, as files' bytes."""

import io
import re
import subprocess
import sys
from itertools import product

import numpy as np
import soundfile
from PIL import Image

from plait.sources.kinds import KINDS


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


def by_ffmpeg(samples, format, codec, rate=16_000, vbr=False, **options):
    """A mono recording. `options` are the muxer's."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format, container_options=options) as container:
        quality = {"flags": "+qscale", "global_quality": "236"} if vbr else {"b": str(3 * rate)}
        stream = container.add_stream(codec, rate, quality, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def as_ffmpeg_reads(file):
    import av

    with av.open(io.BytesIO(file)) as container:
        converter = av.AudioResampler("fltp")
        frames = [each for frame in container.decode(audio=0) for each in converter.resample(frame)]
    return np.concatenate([frame.to_ndarray().mean(0) for frame in frames])


def listed_suffixes(kind):
    """All that a media folder takes, spelled out from their pattern."""
    found = set()
    for pattern in KINDS[kind].suffixes.split("|"):
        letters = re.findall(r"(?:\[(\w+)\]|(\w))(\??)", pattern)
        found |= set(map("".join, product(*([*some, *one, *[""] * len(maybe)] for some, one, maybe in letters))))
    return sorted(found)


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
