"""Trains a tiny retriever from queries to pictures of pages, as ColPali does: late interaction, in-batch negatives.

A page shows words from one package's docstrings, and its queries each name three. The model sees only the pixels.
Each batch comes from one package, so that no negative can be told apart by its paper or its subject alone.
A page has two queries, and `distinct` keeps them out of one batch, where each would count its own page as a negative.

    python examples/retrieval.py
"""

import io
import random
import re
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import corpus
import torch
from PIL import Image, ImageDraw
from torch.nn.functional import cross_entropy, normalize

import plait

LINES, COLUMNS, PATCH = 4, 2, (16, 48)  # a word takes one patch of pixels
SIZE = (LINES * PATCH[0], COLUMNS * PATCH[1])
PAPERS = dict(zip(corpus.PACKAGES, ["white", "ivory", "azure", "mistyrose"], strict=True))
SHARDS, PAGES, EPOCHS = ["train-0", "train-1", "test"], 32, 3


def common_words(package):
    text = " ".join(function["summary"] for function in corpus.functions(package)).lower()
    return [word for word, _ in Counter(re.findall(r"\b[a-z]{4,7}\b", text)).most_common(32)]


def scanned(words, paper):
    """A page as a JPEG file, twice as large as the model takes it."""
    page = Image.new("RGB", (2 * SIZE[1], 2 * SIZE[0]), paper)
    for place, word in enumerate(words):
        line, column = divmod(place, COLUMNS)
        ImageDraw.Draw(page).text((2 * PATCH[1] * column + 4, 2 * PATCH[0] * line + 2), word, "black", font_size=20)
    page.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_shard(path, words, paper):
    """A WebDataset shard: 0.jpg and its query 0.txt, 1.jpg and 1.txt, and so on."""
    rng = random.Random(path.name)
    with tarfile.open(path, "w") as shard:
        pages = [rng.sample(words, LINES * COLUMNS) for _ in range(PAGES)]
        for key, shown in enumerate(pages * 2):
            for field, data in {"jpg": scanned(shown, paper), "txt": " ".join(rng.sample(shown, 3)).encode()}.items():
                member = tarfile.TarInfo(f"{key}.{field}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))


class Retriever(torch.nn.Module):
    """Gives a vector to each word of a query and to each patch of a page."""

    def __init__(self, vocabulary_size):
        super().__init__()
        self.words = torch.nn.Embedding(vocabulary_size, 64)
        self.patches = torch.nn.Conv2d(3, 64, PATCH, stride=PATCH)

    def forward(self, batch):
        """A page's score adds up, over the query's words, the best match among its patches."""
        pixels = batch["jpg"].permute(0, 3, 1, 2) / 255
        patches = self.patches(pixels - pixels.mean((2, 3), keepdim=True)).flatten(2)
        words = self.words(batch["query"])
        matches = torch.einsum("qwd,pdn->qpwn", normalize(words, dim=2), normalize(patches, dim=1))
        scores = matches.amax(3).sum(2)  # [queries, pages]
        return cross_entropy(5 * scores, torch.arange(len(scores)))


def train(folder, vocabulary):
    def with_query(row):
        return {"jpg": row["jpg"], "query": [vocabulary[word] for word in row["txt"].split()]}

    def batches_of(shards):
        sources = {package: plait.read(folder / package / shards).map(with_query) for package in PAPERS}
        return plait.mix(sources, per="batch", label="source").shuffle().decode_images("jpg", size=SIZE, crop=None)

    options = {"distinct": ["jpg"], "last": "drop", "format": "torch", "collate": plait.Pad(0, mask=False)}
    loader = plait.Loader(batches_of("train-*.tar"), 16, **options)
    held_out = plait.Loader(batches_of("test.tar"), 16, **options)

    torch.manual_seed(0)
    model = Retriever(len(vocabulary))
    optimizer = torch.optim.Adam(
        [{"params": model.words.parameters(), "lr": 0.1}, {"params": model.patches.parameters()}]
    )

    @torch.no_grad()
    def held_out_loss():
        held_out.seek(0)
        return torch.stack([model(batch) for batch in held_out]).mean().item()

    before, batches, repeats = held_out_loss(), Counter(), 0
    for _ in range(EPOCHS):
        for batch in loader:
            batches["+".join(sorted(set(batch["source"])))] += 1
            repeats += len(batch["jpg"]) - len({page.numpy().tobytes() for page in batch["jpg"]})
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    after = held_out_loss()
    print(f"{len(loader)} batches an epoch. By source, in all: {dict(batches)}. Pages twice in a batch: {repeats}")
    print(f"Held-out loss: {before:.2f} before, {after:.2f} after")
    return before, after, batches, repeats


def main():
    words = {package: common_words(package) for package in PAPERS}
    vocabulary = {word: number for number, word in enumerate(sorted(set().union(*words.values())))}
    with tempfile.TemporaryDirectory() as folder:
        for package, paper in PAPERS.items():
            Path(folder, package).mkdir()
            for name in SHARDS:
                write_shard(Path(folder, package, f"{name}.tar"), words[package], paper)
        return train(Path(folder), vocabulary)


if __name__ == "__main__":
    main()
