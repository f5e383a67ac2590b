"""Pretrains a tiny language model under torchrun, and goes on from its last checkpoint on any number of ranks.

resume.py runs it. By hand, DATA is a folder with prose.jsonl and code.jsonl, and gets their indexes:

    torchrun --nproc-per-node 2 examples/pretrain.py DATA RUN
"""

import argparse
import json
import os
import signal
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import plait

LENGTH, VOCABULARY, WIDTH = 64, 260, 48


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, activation="gelu", batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, labels):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        logits = self.head(self.layer(self.tokens(ids) + self.places.weight, mask, is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(data, run, steps, kill_at):
    def sequences(name):
        documents = plait.read(data / f"{name}.jsonl").tokenize("bytes").index(data / f"{name}.index")
        return documents.shuffle().repeat().pack(LENGTH, labels="next")

    mixed = plait.mix({"prose": sequences("prose"), "code": sequences("code")}, {"prose": 0.7, "code": 0.3})
    loader = plait.Loader(mixed, global_batch_size=24, steps=steps, format="torch")

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)

    def checkpoint():
        weights, moments = get_state_dict(model, optimizer)
        # The pipeline is indexed, so every rank has the same state, and the checkpoint may keep any one of them.
        return {"model": weights, "optimizer": moments, "data": loader}

    if finished := sorted(run.glob("step-*/.metadata")):  # written last
        state = checkpoint()
        dcp.load(state, checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    for batch in loader:
        loss = model(batch["input_ids"], batch["labels"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(run, loader.step, batch, loss.item())
        if loader.step % 20 == 0:
            dcp.save(checkpoint(), checkpoint_id=run / f"step-{loader.step:06}")
        if loader.step == kill_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def log(run, step, batch, loss):
    """A line for each step on each rank, with a checksum of each row."""
    rows = [zlib.crc32(row.tobytes()) for row in batch["input_ids"].numpy()]
    with open(run / f"rank-{dist.get_rank()}-of-{dist.get_world_size()}.jsonl", "a") as file:
        print(json.dumps({"step": step, "loss": loss, "rows": rows}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path, help="a folder for checkpoints and logs")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--kill-at", type=int, help="die of SIGKILL after this step")
    parser.add_argument("--rendezvous", default="env://")
    options = parser.parse_args()

    options.run.mkdir(parents=True, exist_ok=True)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", options.rendezvous, rank=rank, world_size=world_size)
    train(options.data, options.run, options.steps, options.kill_at)
    dist.destroy_process_group()
