"""Decoding one picture or one recording. Only the ops that use these modules import them, and their libraries."""
