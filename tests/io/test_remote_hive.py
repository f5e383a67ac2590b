"""Folders named key=value behind a URL."""

import pytest
from support import places
from support.files import jsonl

pytestmark = pytest.mark.slow


@places.on("s3", "hf", "zip")
def test_remote_folders_count_alike(place):
    for number, lang in enumerate(["de", "en%2FUS"]):
        place.put(f"lr=0.1/data/lang={lang}/a.jsonl", jsonl([{"id": number}]))
    expected = [{"id": 0, "lang": "de"}, {"id": 1, "lang": "en/US"}]
    assert list(place.read("lr=0.1/data")) == list(place.read("lr=0.1/data/lang=*/*")) == expected
    assert list(place.read("lr=0.1/data/lang=de/a.jsonl")) == expected[:1]


@places.on("http")
def test_the_query_of_a_url_gives_no_column(place):
    place.put("lang=de/a.jsonl", jsonl([{"id": 0}]))
    assert list(place.read("lang=de/a.jsonl?signature=ab/c=d/e")) == [{"id": 0, "lang": "de"}]
