"""A store for the rollouts of reinforcement learning, between generating them and training on them."""

from plait.tools.rollouts.store import RolloutStore

__all__ = ["RolloutStore"]
