"""HTML and SVG elements. Every string is escaped, unless it is an element itself."""

from __future__ import annotations

import html

from plait.redact import visible


class Markup(str):
    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Attributes are written with `_` for `-`, as in text_anchor, and `class_` for class."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(round(value, 1) if isinstance(value, float) else value)}"'
        for key, value in attributes.items()
    )
    end = "" if name == "img" else f"</{name}>"  # that element has no end tag
    return Markup(f"<{name}{pairs}>{''.join(map(_text, children))}{end}")


def _text(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape("\n".join(map(visible, str(value).split("\n"))))
