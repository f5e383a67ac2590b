"""Every loader of pictures. Each shuffles, decodes, takes a random crop, resizes it and stacks a batch.

Each imports its own library, since they run in different environments.
"""

import io
import itertools
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.job import PICTURES, SIDE, Job, cores

BUFFER = 1000  # rows, for the loaders that must hold what they shuffle
LOCAL = threading.local()


def random_box(width, height):
    """As torchvision's RandomResizedCrop draws it: left, top, right, bottom."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def with_pillow(data):
    from PIL import Image

    image = Image.open(io.BytesIO(data))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, random_box(*image.size)))


def with_simplejpeg(data):
    """The libraries that `decode_images` uses, without its checks."""
    import simplejpeg
    from cykooz_resizer import FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    if not hasattr(LOCAL, "resizer"):
        LOCAL.resizer, LOCAL.options = Resizer(), ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))
    pixels = simplejpeg.decode_jpeg(data)
    left, top, right, bottom = random_box(pixels.shape[1], pixels.shape[0])
    part = ImageData(right - left, bottom - top, PixelType.U8x3, pixels[top:bottom, left:right].tobytes())
    LOCAL.resizer.resize(part, resized := ImageData(SIDE, SIDE, PixelType.U8x3), LOCAL.options)
    return np.frombuffer(resized.get_buffer(), np.uint8).reshape(SIDE, SIDE, 3)


def paths(job):
    """The folder's files, shuffled."""
    found = sorted(Job("images-folder", job.size).folder("photos").glob("*/*.jpg"))
    return random.Random(0).sample(found, len(found))


def ceiling(job):
    files = [path.read_bytes() for path in paths(job)[:256]]

    def decode(start):
        for data in files[start : start + PICTURES]:
            with_simplejpeg(data)
        return PICTURES

    def batches():
        with ThreadPoolExecutor(cores()) as pool:
            starts = itertools.cycle(range(0, len(files) - PICTURES + 1, PICTURES))
            running = [pool.submit(decode, next(starts)) for _ in range(2 * cores())]
            for start in starts:
                yield running.pop(0).result()
                running.append(pool.submit(decode, start))

    return batches()


def shuffled(job):
    import plait

    rows = plait.read(job.folder("photos"))
    if job.workload == "images-parquet":
        return rows.shuffle(window=BUFFER)
    return rows.shuffle().rename_columns({"jpg": "image"}) if job.workload == "images-tar" else rows.shuffle()


def _steps(data):
    import plait

    with plait.Loader(data, PICTURES) as loader:
        for batch in loader:
            loader.state_dict()
            yield batch["image"]


def plait_decoding(job):
    return _steps(shuffled(job).repeat().decode_images("image", size=SIDE, crop="random"))


def plait_with_pillow(job):
    def decoded(row):
        return {"image": with_pillow(row["image"]["bytes"])}

    return _steps(shuffled(job).repeat().map(decoded, threads=cores()))


class Files:
    def __init__(self, files, decode):
        self.files, self.decode = files, decode

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.decode(self.files[index].read_bytes())


def _from_workers(dataset, workers, **options):
    from torch.utils.data import DataLoader

    def batches():
        for batch in DataLoader(dataset, PICTURES, num_workers=workers, drop_last=True, **options):
            yield (batch["image"] if isinstance(batch, dict) else batch).numpy()

    return batches()


def data_loader(job, workers=0, decoder="with_pillow"):
    """Over the folder, whatever the workload."""
    return _from_workers(Files(paths(job), globals()[decoder]), workers)


def webdataset(job, workers=0):
    from webdataset import WebDataset

    samples = WebDataset(job.files("photos"), shardshuffle=100).shuffle(BUFFER // max(1, workers))
    return _from_workers(samples.map(lambda sample: with_pillow(sample["jpg"])), workers)


def datasets(job, workers=0):
    """Memory-mapped, after it has converted the Parquet files to Arrow."""
    from datasets import load_dataset

    rows = load_dataset("parquet", data_files=job.files("photos"), split="train")
    rows = rows.with_transform(lambda batch: {"image": [with_pillow(cell["bytes"]) for cell in batch["image"]]})
    return _from_workers(rows, workers, shuffle=True)


def spdl(job, threads=1, decoder="with_pillow"):
    from spdl.pipeline import PipelineBuilder

    files, decode = paths(job), globals()[decoder]

    def batch(start):
        return np.stack([decode(path.read_bytes()) for path in files[start : start + PICTURES]])

    def batches():
        source = PipelineBuilder().add_source(range(0, len(files) - PICTURES + 1, PICTURES))
        pipeline = source.pipe(batch, concurrency=threads).add_sink(2).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return batches()
