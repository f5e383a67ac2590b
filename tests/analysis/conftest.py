from support.commands import cli, recipe, texts
from support.reports import hostile

__all__ = ["cli", "hostile", "recipe", "texts"]
