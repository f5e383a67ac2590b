"""Recipes: a pipeline and its loader as YAML."""

from __future__ import annotations

from typing import Any

from plait.dataset import PathLike
from plait.loader.loader import Loader


def load(recipe_path: PathLike, **loader_options: Any) -> Loader:
    """The Loader that a YAML recipe describes. `loader_options` take the place of the recipe's own."""
    from plait.recipe.parse import read_recipe

    return read_recipe(recipe_path).loader(**loader_options)
