"""File formats, each in a module of its own. A format scans a file into units, and decodes one unit at a time."""

from typing import TypeVar

from plait.formats.base import FileFormat, Format

__all__ = ["Format", "register_format"]

F = TypeVar("F", bound=type[Format | FileFormat])


def register_format(format: F) -> F:
    """Makes a format known to `read`, and returns it. Use it as a decorator.

    Args:
        format: A subclass of Format. Its name and suffixes win over built-in ones, and may not be those of another
            registered format. Its suffixes also win over any signature. `Dataset.cache` folders and `read_blt` always
            use the built-in Arrow reader.

    Example:
        >>> import pathlib, pyarrow as pa
        >>> @plait.register_format
        ... class Words(plait.Format):
        ...     name, suffixes = "words", (".words",)
        ...     def read(self, file):
        ...         yield pa.table({"word": file.read().decode().split()})
        >>> _ = pathlib.Path("a.words").write_text("one two")
        >>> plait.read("a.words").head()
        [{'word': 'one'}, {'word': 'two'}]
    """
    from plait.formats.registry import register  # `import plait` need not load every format

    register(format)
    return format
