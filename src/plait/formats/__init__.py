"""One file a format: scan a file into units, decode a unit."""

from typing import TypeVar

from plait.formats.base import Format

__all__ = ["Format", "register_format"]

F = TypeVar("F", bound=type[Format])


def register_format(format: F) -> F:
    """Makes a `Format` subclass known to `read`. Use it as a decorator."""
    from plait.formats.registry import register  # `import plait` need not load every format

    register(format)
    return format
