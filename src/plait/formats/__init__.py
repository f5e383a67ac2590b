"""One file a format: scan a file into units, decode a unit."""

from plait.formats.base import Format
from plait.formats.registry import register_format

__all__ = ["Format", "register_format"]
