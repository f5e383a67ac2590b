"""Trains a bigram model in JAX. Under jax.distributed, each process gets its own rows of the global batch.

python examples/jax_bigram.py
"""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import plait


def loss_of(table, ids):
    logprobs = jax.nn.log_softmax(table)
    return -jnp.mean(logprobs[ids[:, :-1], ids[:, 1:]])


@jax.jit
def step(table, ids):
    loss, gradient = jax.value_and_grad(loss_of)(table, ids)
    return table - 50 * gradient, loss


def main():
    data = plait.from_rows({"text": list(topics.values())}).shuffle().repeat().tokenize("bytes").pack(128)
    by_row = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    table, losses = jnp.zeros((260, 260)), []
    for batch in plait.Loader(data, global_batch_size=32, steps=100, format="numpy"):
        table, loss = step(table, jax.make_array_from_process_local_data(by_row, batch["input_ids"]))
        losses.append(float(loss))
    print(f"Loss: {losses[0]:.2f} at first, {losses[-1]:.2f} after {len(losses)} steps")
    return losses


if __name__ == "__main__":
    main()
