"""Stored rows as the ops see them: sources made of files, and tables in memory.

Files become a source in one way. `listing` walks each path once, and `manifests` and `splits` narrow what it found.
An `*opening` module puts the chosen files in a `scanning.Listed`, which scans them into a `Catalog` and makes the
source of that.
"""
