import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import pytest

HOSTILE = '</pre><script>document.title="taken"</script><img src=x onerror=alert(1)>&amp;'
NAME = '"><svg onload=alert(1)>'
SECTIONS = ["Pipeline", "Mixture", "Passes", "Document lengths", "Packing waste", "Shuffle", "Sources", "Samples"]

# Runs in a page around the report, since the report itself allows no script.
PROBE = """<iframe src="report.html" width="{width}" height="900" onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
const inside = (part, box = part.closest('svg').getBoundingClientRect(), own = part.getBoundingClientRect()) =>
    own.left >= box.left - 1 && own.right <= box.right + 1 && own.top >= box.top - 1 && own.bottom <= box.bottom + 1;
document.body.textContent = encodeURIComponent(JSON.stringify({{
    title: page.title,
    headings: all('h2').map(each => each.textContent),
    charts: all('svg').map(each => each.getBBox().height),
    clipped: all('svg text').filter(each => !inside(each)).map(each => each.textContent),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    styled: getComputedStyle(page.querySelector('main')).display,
    foreign: all('script, img, [onload]').length + this.contentWindow.performance.getEntriesByType('resource').length,
    samples: all('pre').map(each => each.textContent),
}}))"></iframe>"""


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(file).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile(cli, recipe):
    sources = {"web": {"path": "web", "columns": ["text"]}, NAME: {"from_rows": [{"text": HOSTILE}]}}
    recipe(sources=sources, steps=["shuffle", "repeat", {"tokenize": "bytes"}], mix={"weights": {"web": 1, NAME: 1}})
    assert cli("report r.yaml --steps 50 --out report.html").code == 0


def test_the_page_is_self_contained_and_users_text_stays_text(hostile):
    page = Page("report.html")
    assert HOSTILE in page.text and NAME in page.text
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not any(key in ("src", "href") or key.startswith("on") for _, attrs in page.tags for key in attrs)


@pytest.mark.parametrize("width", [1200, 400])
@pytest.mark.slow
def test_the_page_renders_in_a_browser(hostile, tmp_path, width):
    assert shutil.which("chromium"), "This test needs Chromium. Install it with: apt-get install chromium"
    Path("probe.html").write_text(PROBE.format(width=width))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = ["chromium", *flags, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(unquote(dom.partition("<body>")[2].partition("</body>")[0]))
    assert (seen["title"], seen["headings"], seen["styled"]) == ("r.yaml: plait report", SECTIONS, "grid")
    assert len(seen["charts"]) == 7 and min(seen["charts"]) > 20
    assert (seen["clipped"], seen["overflow"], seen["foreign"]) == ([], 0, 0)
    assert f"input_ids: <s>{HOSTILE}</s>" in seen["samples"]


def test_the_shuffle_chart_tells_file_order_from_a_shuffle(cli, recipe):
    def heights(steps):
        recipe(sources=None, source="web", steps=steps, global_batch_size=1)
        cli("report r.yaml --steps 200")
        (dots,) = (attrs["d"] for _, attrs in Page("report.html").tags if attrs.get("class") == "dots")
        return [-int(dot.split()[1]) for dot in dots.split("h0")[:-1]]

    in_order, shuffled = heights([]), heights(["shuffle"])
    assert len(in_order) == 200 and in_order == sorted(in_order)
    assert shuffled != sorted(shuffled)


def test_padding_by_collate_counts_as_waste(cli, recipe):
    recipe(steps=["shuffle", {"tokenize": "bytes"}], collate={"pad": {"pad_id": 0, "length": 200}})
    stats = cli("report r.yaml --steps 10 --json").json["stats"]
    assert stats["tokens"] + stats["padded"]["tokens"] == 10 * 8 * 200
    assert f"{stats['padded']['tokens'] / 16_000:.1%}" in Page("report.html").text


def test_many_sources_share_one_colour_past_the_largest(cli, recipe):
    recipe(sources={f"s{n}": {"from_rows": {"x": [n] * n}} for n in range(1, 21)}, steps=[])
    assert cli("report r.yaml --steps 100").code == 0
    assert "12 others" in Page("report.html").text
