"""The prompts of reinforcement learning, between handing them out and finishing with them."""

from plait.tools.pool.pool import PromptPool

__all__ = ["PromptPool"]
