"""Decoding a column of pictures or recordings, on the rank's share of the cores."""

from plait.ops.decode.audio import DecodeAudio
from plait.ops.decode.base import Decode
from plait.ops.decode.images import DecodeImages

__all__ = ["Decode", "DecodeAudio", "DecodeImages"]
