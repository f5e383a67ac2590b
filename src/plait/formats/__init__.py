"""File formats, each in a module of its own. A format scans a file into units, and decodes one unit at a time."""

from typing import TypeVar

from plait.formats.base import FileFormat, Format

__all__ = ["Format", "register_format"]

F = TypeVar("F", bound=type[Format | FileFormat])


def register_format(format: F) -> F:
    """Makes a subclass of `Format` or `FileFormat` known to `read`. Use it as a decorator."""
    from plait.formats.registry import register  # `import plait` need not load every format

    register(format)
    return format
