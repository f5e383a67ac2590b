"""Trains a tiny retriever, from a function's summary to its code, with in-batch negatives.

Each batch comes from one package, so that no negative can be told apart by its package alone.

    python examples/retrieval.py
"""

import re
import zlib
from collections import Counter

import corpus
import torch
from torch.nn.functional import cross_entropy, normalize

import plait

BUCKETS, HELD_OUT, EPOCHS = 4096, 16, 6


def trigrams(text):
    words = [f" {word} " for word in re.findall("[a-z]+", text.lower())] or [" _ "]
    grams = {word[start : start + 3] for word in words for start in range(len(word) - 2)}
    return sorted(1 + zlib.crc32(gram.encode()) % (BUCKETS - 1) for gram in grams)  # 0 pads


def pairs(package):
    functions = sorted(corpus.functions(package), key=lambda function: zlib.crc32(function["code"].encode()))
    return plait.from_rows([{"query": trigrams(each["summary"]), "code": trigrams(each["code"])} for each in functions])


def main():
    sources = {package: pairs(package) for package in corpus.PACKAGES}
    train = plait.mix({name: rows.skip(HELD_OUT) for name, rows in sources.items()}, per="batch", label="source")
    held_out = plait.mix({name: rows.take(HELD_OUT) for name, rows in sources.items()}, per="batch")
    options = {"format": "torch", "collate": plait.Pad(0, mask=False)}
    loader = plait.Loader(train.shuffle(), 32, last="drop", **options)

    torch.manual_seed(0)
    encoder = torch.nn.EmbeddingBag(BUCKETS, 64, padding_idx=0)
    optimizer = torch.optim.Adam(encoder.parameters(), 0.05)

    def loss_of(batch):
        scores = normalize(encoder(batch["query"])) @ normalize(encoder(batch["code"])).T
        return cross_entropy(10 * scores, torch.arange(len(scores)))

    def held_out_loss():
        return torch.stack([loss_of(batch) for batch in plait.Loader(held_out, HELD_OUT, **options)]).mean().item()

    before, batches = held_out_loss(), Counter()
    for _ in range(EPOCHS):
        for batch in loader:
            batches["+".join(sorted(set(batch["source"])))] += 1
            loss_of(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    after = held_out_loss()
    print(f"{len(loader)} batches an epoch. By source, in all: {dict(batches)}")
    print(f"Held-out loss: {before:.2f} before, {after:.2f} after")
    return before, after, batches


if __name__ == "__main__":
    main()
