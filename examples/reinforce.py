"""A reinforcement learning loop: prompts, rollouts, a store, micro-batches. It restarts halfway and loses nothing.

The policy learns to answer each digit of a prompt with the next one.

    python examples/reinforce.py
"""

import tempfile
from pathlib import Path
from statistics import fmean

import torch

import plait

DIGITS, SAMPLES, ROUNDS = 6, 4, 10
PROMPTS = [{"query": [(row * row + place) % DIGITS for place in range(2 + row % 5)]} for row in range(50)]


class Job:
    def __init__(self):
        self.policy = torch.nn.Embedding.from_pretrained(torch.zeros(DIGITS, DIGITS), freeze=False)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.2)
        self.random = torch.Generator().manual_seed(0)
        self.prompts = plait.Loader(plait.from_rows(PROMPTS).shuffle().repeat(), 6, steps=ROUNDS, format="torch")
        self.store = plait.RolloutStore(capacity=256, group="prompt")
        self.rollouts = None  # a loader over this round's store

    def run(self):
        """Yields the ids and rewards of the rollouts that each update used."""
        if self.rollouts is not None:  # a round that was under way
            yield from map(self.update, self.rollouts)
        for batch in self.prompts:
            self.store.clear()
            for index, query in enumerate(batch["query"]):
                self.store.push(self.sample(f"{self.prompts.step}.{index}", query))
            self.rollouts = self.read_store()
            yield from map(self.update, self.rollouts)

    def read_store(self):
        rollouts = self.store.dataset().shuffle()
        return plait.Loader(rollouts, 8, seed=self.prompts.step, format="torch", collate=plait.Pad(0))

    def sample(self, prompt, query):
        chances = self.policy(query).detach().softmax(-1)
        responses = torch.multinomial(chances, SAMPLES, replacement=True, generator=self.random).T
        rewards = (responses == (query + 1) % DIGITS).float().mean(-1)
        return [
            {
                "id": f"{prompt}.{index}",
                "prompt": prompt,
                "query": query,
                "response": response,
                "reward": reward,
                "advantage": reward - rewards.mean(),
            }
            for index, (response, reward) in enumerate(zip(responses, rewards, strict=True))
        ]

    def update(self, batch):
        parts = plait.microbatches(batch, max_tokens=16, tokens="response_mask", targets="response_mask")
        for part, weight in zip(parts, parts.weights(), strict=True):
            logprobs = torch.distributions.Categorical(logits=self.policy(part["query"])).log_prob(part["response"])
            losses = -part["advantage"][:, None] * logprobs
            (losses[part["response_mask"].bool()].mean() * weight).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return list(zip(batch["id"], batch["reward"].tolist(), strict=True))

    def save(self, folder):
        states = {name: getattr(self, name).state_dict() for name in ("policy", "optimizer", "prompts", "rollouts")}
        self.store.save(folder / "rollouts.plait")
        torch.save({**states, "random": self.random.get_state()}, folder / "job.pt")

    def load(self, folder):
        states = torch.load(folder / "job.pt")
        for name in ("policy", "optimizer", "prompts"):
            getattr(self, name).load_state_dict(states[name])
        self.random.set_state(states["random"])
        self.store = plait.RolloutStore.load(folder / "rollouts.plait")
        self.rollouts = self.read_store()
        self.rollouts.load_state_dict(states["rollouts"])


def main():
    whole = Job()
    expected = list(whole.run())

    first, second = Job(), Job()
    running = first.run()
    updates = [next(running) for _ in range(len(expected) // 2 + 1)]  # one update into a round
    with tempfile.TemporaryDirectory() as folder:
        first.save(Path(folder))
        second.load(Path(folder))
    updates += second.run()

    ids, rewards = zip(*(rollout for update in updates for rollout in update), strict=True)
    same = updates == expected and torch.equal(second.policy.weight, whole.policy.weight)
    print(f"Trained on {len(ids)} rollouts, {len(set(ids))} of them distinct, with a restart in the middle of a round.")
    print(f"The same updates and weights as without it: {same}")
    print(f"Mean reward: {fmean(rewards[:24]):.2f} in the first round, {fmean(rewards[-24:]):.2f} in the last")
    return ids, rewards, same


if __name__ == "__main__":
    main()
