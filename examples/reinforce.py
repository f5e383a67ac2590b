"""Reinforcement learning under torchrun, which goes on from its last checkpoint on 1, 2, 3 or 6 ranks.

The policy learns to answer each digit of a prompt with the next one. Only a response without a mistake is rewarded.

    torchrun --nproc-per-node 2 examples/reinforce.py RUN
"""

import argparse
import json
import os
import signal
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after the process group is made, it would keep the group's threads alive
from torch.distributions import Categorical

import plait

DIGITS, SAMPLES = 3, 4
TAKEN, GROUPS, BATCH = 24, 6, 12  # prompts that are sampled at once, groups in a round, and rollouts in a step
REFILLS = 10  # a policy that solves every prompt, or none, gives no more groups however long it is sampled
PROMPTS = [{"query": [(row // 6 + place * row) % DIGITS for place in range(1 + row % 6)]} for row in range(60)]


class Job:
    def __init__(self, run):
        self.policy = torch.nn.Embedding.from_pretrained(torch.zeros(DIGITS, DIGITS), freeze=False)
        self.model = torch.nn.parallel.DistributedDataParallel(self.policy)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.06)
        # Every rank has the same pool and the same store, and makes the same calls on them.
        self.pool = plait.PromptPool(plait.from_rows(PROMPTS).shuffle())
        self.store = plait.RolloutStore(group="ticket")
        self.round, self.checkpoint = 0, run / "checkpoint.pt"
        if self.checkpoint.exists():
            states = torch.load(self.checkpoint)
            self.round = states.pop("round")
            for name, state in states.items():
                getattr(self, name).load_state_dict(state)

    def collect(self, log):
        """Gives a round's groups, or None if too few teach anything. The rest wait, unless they grow too old."""
        stale = []
        self.store.drop_older_than(self.round - 1, on_drop=lambda group: stale.append(group[0]["ticket"]))
        self.pool.requeue(stale)
        log.update(stale=stale, taken=[], solved=[], dropped=[])
        while (ready := self.store.pop(GROUPS)) is None and len(log["taken"]) < REFILLS * TAKEN:
            self.refill(log)
        return ready

    def refill(self, log):
        prompts, own = self.pool.take(TAKEN), plait.RolloutStore(group="ticket")
        for prompt in prompts[dist.get_rank() :: dist.get_world_size()]:
            own.push(self.sample(prompt))
        sampled, alike = plait.torch.gather_store(own), []
        log["taken"] += [[prompt["_ticket"], prompt["_row"]] for prompt in prompts]
        log["reward"] = fmean(rollout["reward"] for rollout in sampled)

        solved = {rollout["row"] for rollout in sampled if rollout["pass_rate"] == 1}
        self.pool.set_weights({prompt["_row"]: 0.1 if prompt["_row"] in solved else 1 for prompt in prompts})
        sampled.filter(
            lambda group: 0 < group[0]["pass_rate"] < 1, on_drop=lambda group: alike.append(group[0]["ticket"])
        )
        self.pool.done(alike)  # equal rewards teach nothing
        self.store.push(sampled)
        log["solved"] += solved
        log["dropped"] += alike

    def sample(self, prompt):
        torch.manual_seed(prompt["_ticket"] * 1000 + self.round)
        query = torch.tensor(prompt["query"])
        responses = Categorical(logits=self.policy(query)).sample([SAMPLES])
        rewards = (responses == (query + 1) % DIGITS).all(1).float().tolist()
        group = {"ticket": prompt["_ticket"], "row": prompt["_row"], "version": self.round, "pass_rate": fmean(rewards)}
        pairs = zip(responses, rewards, strict=True)
        return [{**group, "query": query, "response": response, "reward": reward} for response, reward in pairs]

    def train(self, ready, log):
        rollouts, log["steps"] = ready.dataset().shuffle(), []
        options = {"seed": self.round, "balance": "response", "lanes": 6, "format": "torch", "collate": plait.Pad(0)}
        for batch in plait.Loader(rollouts, BATCH, **options):
            logprobs = Categorical(logits=self.model(batch["query"])).log_prob(batch["response"])
            advantages = batch["reward"] - batch["pass_rate"]
            (-advantages * (logprobs * batch["response_mask"]).sum(1)).mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            log["steps"].append({"tickets": batch["ticket"].tolist(), "tokens": int(batch["response_mask"].sum())})
        self.pool.done({rollout["ticket"] for rollout in ready})
        self.round += 1
        log["open"] = sorted({(rollout["ticket"], rollout["row"]) for rollout in self.store})
        log["policy"] = self.policy.weight.abs().sum().item()

    def save(self):
        """The store is left out: the tickets of its rollouts are open, so a resume samples their prompts again."""
        if dist.get_rank() == 0:
            states = {name: getattr(self, name).state_dict() for name in ("policy", "optimizer", "pool")}
            torch.save({**states, "round": self.round}, draft := self.checkpoint.with_suffix(".part"))
            draft.replace(self.checkpoint)


def main(run, rounds, kill_at):
    job = Job(run)
    while job.round < rounds:
        log = {"round": job.round}
        if (ready := job.collect(log)) is None:
            if dist.get_rank() == 0:
                print(f"Round {job.round}: there is nothing left to learn, at a reward of {log['reward']:.2f}")
            return
        if job.round == kill_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        job.train(ready, log)
        job.save()
        with open(run / f"rank-{dist.get_rank()}-of-{dist.get_world_size()}.jsonl", "a") as file:
            print(json.dumps(log), file=file)
        if dist.get_rank() == 0 and log["taken"]:
            print(f"Round {log['round']}: sampled {len(log['taken'])} prompts, with a reward of {log['reward']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="a folder for the checkpoint and the logs")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--kill-at", type=int, help="die of SIGKILL in this round, between sampling and training")
    parser.add_argument("--rendezvous", default="env://")
    options = parser.parse_args()

    options.run.mkdir(parents=True, exist_ok=True)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", options.rendezvous, rank=rank, world_size=world_size)
    main(options.run, options.rounds, options.kill_at)
    dist.destroy_process_group()
