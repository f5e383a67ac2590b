"""A report whose rows and names try to break out of the page."""

import pytest

HOSTILE = '</pre><script>document.title="taken"</script><img src=x onerror=alert(1)>&amp;'
NAME = '"><svg onload=alert(1)>'


@pytest.fixture
def hostile(cli, recipe):
    sources = {"web": {"path": "web", "columns": ["text"]}, NAME: {"from_rows": [{"text": HOSTILE}]}}
    recipe(sources=sources, steps=["shuffle", "repeat", {"tokenize": "bytes"}], mix={"weights": {"web": 1, NAME: 1}})
    assert cli("report r.yaml --steps 50 --out report.html").code == 0
