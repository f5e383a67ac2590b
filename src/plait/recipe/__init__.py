"""Recipes: a pipeline and its loader as YAML."""

from __future__ import annotations

from typing import Any

from plait.dataset import PathLike
from plait.loader.loader import Loader


def load(recipe_path: PathLike, **loader_options: Any) -> Loader:
    """The Loader that a YAML recipe describes.

    Args:
        recipe_path: The recipe's file. Paths in it are relative to it.
        **loader_options: Arguments of Loader, which take the place of the recipe's own.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("recipe.yaml").write_text("{global_batch_size: 2, source: {from_rows: [{n: 1}, {n: 2}]}}")
        >>> list(plait.load("recipe.yaml", format="python"))
        [{'n': [1, 2]}]
    """
    from plait.recipe.parse import read_recipe

    return read_recipe(recipe_path).loader(**loader_options)
