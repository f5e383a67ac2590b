"""The manual's samples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest
from support.docs import ROOT, WITHOUT_TRITON, samples

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
DOWNLOADING = "fine-tuning.md", "tokenizing.md"
WITH_SAMPLES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.network] if page.name in DOWNLOADING else [])
    for page in PAGES
    if samples(page)
]


@pytest.mark.parametrize("page", WITH_SAMPLES)
@pytest.mark.slow
def test_a_page_s_samples_run_from_top_to_bottom(page, tmp_path):
    preamble = [WITHOUT_TRITON, *samples(ROOT / "docs/pretraining.md")] if page.name == "adapters.md" else []
    (tmp_path / "page.py").write_text("\n".join(preamble + samples(page)))
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
