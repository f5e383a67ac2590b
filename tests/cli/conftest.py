from support.commands import cli, recipe, texts

__all__ = ["cli", "recipe", "texts"]
