"""Steers a run. Its weights follow each source's loss throughout.

It meets a bad shard on 2 ranks, and is killed. The spike in its loss is traced to the shard. It is then resumed on 3
ranks, without that shard and with a longer context.

python examples/steer.py
"""

import argparse
import json
import os
import random
import signal
import tempfile
from collections import Counter
from pathlib import Path

import corpus
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after the process group is made, it would keep the group's threads alive
from launch import launch

import plait
from plait.torch import gather_state

NAMES, STEPS, KILL_AT = ["code", "prose"], 70, 45


def make_loader(folder, bad_files=(), longer_from=None, **options):
    length = plait.Schedule({0: 32, longer_from: 64}) if longer_from else 32
    # In file order, a shard's documents come together, as they do in a large run that is shuffled by blocks.
    sources = {
        "code": plait.read(folder / "code.jsonl"),
        "prose": plait.read(folder / "prose").exclude(files=bad_files),
    }
    packed = {name: each.tokenize("bytes").repeat().pack(length, labels="next") for name, each in sources.items()}
    data = plait.mix(packed, {"code": 1, "prose": 1}, label="source")
    return plait.Loader(data, 12, steps=STEPS, format="torch", **options)


def train(folder, bad_files, longer_from):
    loader, checkpoint = make_loader(folder, bad_files, longer_from), folder / "checkpoint.pt"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(260, 260, _weight=torch.zeros(260, 260)))
    optimizer = torch.optim.Adam(model.parameters(), 0.3)
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if resumed := checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    totals = torch.zeros(2, len(NAMES))  # each source's loss and rows, since the weights were last set
    for batch in loader:
        losses = torch.nn.functional.cross_entropy(model(batch["input_ids"]).mT, batch["labels"], reduction="none")
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for source, loss in zip(batch["source"], losses.mean(1).tolist(), strict=True):
            totals[:, NAMES.index(source)] += torch.tensor([loss, 1])
        with open(folder / f"log-{dist.get_rank()}-of-{dist.get_world_size()}.jsonl", "a") as log:
            print(
                json.dumps({"step": loader.step - 1, "loss": losses.mean().item(), "trace": loader.trace()}), file=log
            )

        if loader.step % 10 == 0:
            dist.all_reduce(totals)  # so that every rank sets the same weights
            loader.set_weights(dict(zip(NAMES, (totals[0] / totals[1]).tolist(), strict=True)))
            totals.zero_()
            # Once rows have been excluded, each rank's state has only its own lanes. So gather them.
            states = {name: part.state_dict() for name, part in parts.items()} | {"data": gather_state(loader)}
            if dist.get_rank() == 0:
                torch.save(states, checkpoint)
        if loader.step == KILL_AT and not resumed:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def write_shards(folder):
    """The second of three shards of prose is noise."""
    corpus.write_text(folder)
    lines, noise = (folder / "prose.jsonl").read_text().splitlines(keepends=True), random.Random(0)
    first = next(count for count in range(len(lines)) if len("".join(lines[:count])) > 6000)
    bad = [json.dumps({"text": "".join(map(chr, noise.choices(range(33, 127), k=200)))}) + "\n" for _ in range(100)]
    (folder / "prose").mkdir()
    for number, shard in enumerate([lines[:first], bad, lines[first:]]):
        (folder / f"prose/{number}.jsonl").write_text("".join(shard))


def logged(folder, ranks):
    return [json.loads(line) for log in folder.glob(f"log-*-of-{ranks}.jsonl") for line in log.read_text().splitlines()]


def main():
    with tempfile.TemporaryDirectory() as name:
        write_shards(folder := Path(name))
        launch(2, folder, [__file__, folder], killed=True)
        state, before = torch.load(folder / "checkpoint.pt")["data"], logged(folder, 2)

        spike = max((entry for entry in before if 15 < entry["step"] < state["step"]), key=lambda entry: entry["loss"])
        with make_loader(folder) as replay:
            replay.load_state_dict(state)  # it has the weights that were really used
            replay.seek(spike["step"])
            next(iter(replay))
            (bad,) = {piece["file"] for piece in replay.trace() if piece["source"] == "prose"}
        print(f"The loss was {spike['loss']:.1f} at step {spike['step']}, whose prose came from {Path(bad).name}.")

        launch(3, folder, [__file__, folder, f"--exclude={bad}", f"--longer-from={state['step'] + 10}"])
        after = logged(folder, 3)
        with make_loader(folder, [bad], state["step"] + 10) as replay:
            replay.load_state_dict(torch.load(folder / "checkpoint.pt")["data"])
            share = replay.stats()["sources"]["prose"]["asked_share"]

    kept = [entry for entry in before if entry["step"] < state["step"]] + after
    pieces = [piece for entry in kept for piece in entry["trace"]]
    tokens = Counter((each["file"], each["row"], at) for each in pieces for at in range(each["start"], each["stop"]))
    from_bad = sum(piece["file"] == bad for entry in after for piece in entry["trace"])
    print(f"Resumed at step {state['step']} on 3 ranks, and served {from_bad} pieces of that shard since.")
    print(f"{len(tokens):,} different tokens of {tokens.total():,}. Prose now has {share:.0%} of the weight.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, nargs="?", help="given when it is one rank of a job")
    parser.add_argument("--exclude", action="append", default=[])
    parser.add_argument("--longer-from", type=int)
    parser.add_argument("--rendezvous")
    options = parser.parse_args()
    if options.folder is None:
        main()
    else:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", options.rendezvous, rank=rank, world_size=world_size)
        train(options.folder, options.exclude, options.longer_from)
        dist.destroy_process_group()
