"""These tests need Chromium, so only `make test-browser` runs them."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from support.reports import HOSTILE

pytestmark = pytest.mark.browser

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


@pytest.mark.parametrize("width", [1200, 400])
def test_the_page_renders_in_a_browser(hostile, tmp_path, width):
    assert shutil.which("chromium"), "This test needs Chromium. Install it with: apt-get install chromium"
    Path("probe.html").write_text(PROBE.format(width=width))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"),
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium refuses to start as root otherwise
    command = ["chromium", *flags, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(unquote(dom.partition("<body>")[2].partition("</body>")[0]))
    assert (seen["title"], seen["headings"], seen["styled"]) == ("r.yaml: plait report", SECTIONS, "grid")
    assert len(seen["charts"]) == 7 and min(seen["charts"]) > 20
    assert (seen["clipped"], seen["overflow"], seen["foreign"]) == ([], 0, 0)
    assert f"input_ids: <s>{HOSTILE}</s>" in seen["samples"]
