"""Tools that stand beside a loader: padding, micro-batches, a shuffle for any iterable, and a store for rollouts."""
