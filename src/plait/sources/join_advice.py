"""How to join the parts of well-known layouts, for the error that refuses to read them as one."""

from __future__ import annotations

import posixpath
import re


def join_advice(layout: str, side: str, main: str) -> str:
    """Python that gives the joined rows. It takes the name of a side file, and a path for the main part."""

    def read(path: str) -> str:
        return f"plait.read({path!r})"

    if layout == "Dolma":
        root, _, within = side.rpartition("attributes/")
        name = within.partition("/")[0]
        return f"{read(main)}.join({read(f'{root}attributes/{name}')}.rename_columns({ {'attributes': name}!r}))"
    if layout == "Lhotse Shar":
        return f"{read(main)}.join({read(re.sub(r'[.][0-9]+[.](?=[^/]*$)', '.*.', side))})"
    if layout == "Lhotse":
        recordings = main.removesuffix("*supervisions*") + "*recordings*"
        return f"{read(main)}.join({read(recordings)}, on=('recording_id', 'id'), prefix='recording_')"
    qrels = posixpath.join(posixpath.dirname(side), "qrels/train.tsv")
    queries = f"join({read(side)}, on=('query-id', '_id'), prefix='query_')"
    return f"{read(qrels)}.{queries}.join({read(main)}, on=('corpus-id', '_id'))"
