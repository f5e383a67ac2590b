"""The kinds of file that a media folder holds, by their suffixes."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from plait.io.store import base_name


class Kind(NamedTuple):
    format: str
    column: str
    suffixes: str  # a regular expression

    def has(self, path: str) -> bool:
        return bool(re.fullmatch(self.suffixes, os.path.splitext(base_name(path))[1][1:].lower()))


KINDS = {
    "images": Kind("images", "image", "jpe?g|jpe|jfif|a?png|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|j2k|p[bgpn]m|tga"),
    "audio": Kind("audio", "audio", "wav|flac|mp3|ogg|oga|opus|aiff?|au|caf|w64|rf64|sph|nist|m4a|aac|wma"),
}
VIDEOS = Kind("videos", "video", "mp4|m4v|mov|mkv|webm|avi|mpe?g|wmv|flv|ogv|3gp|m2ts")  # known only to be refused


def is_media(path: str) -> bool:
    return any(kind.has(path) for kind in KINDS.values())
