"""Decoding one picture or one recording. Only the steps that use these modules import them, and their libraries."""
