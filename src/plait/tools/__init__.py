"""Tools that stand beside a loader: collates, micro-batches, a shuffle buffer, a prompt pool and a rollout store."""
