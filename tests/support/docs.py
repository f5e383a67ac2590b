"""The manual's Python samples, for tests to run as they are written."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

# torchtitan's __init__ imports GPU kernels, which need Triton. This lets its other modules be imported without them.
WITHOUT_TRITON = """
import importlib.util, sys
sys.modules["torchtitan"] = importlib.util.module_from_spec(importlib.util.find_spec("torchtitan"))
"""


def samples(page, *headings):
    """All of a page's samples, or those under these headings."""
    text = page.read_text()
    if headings:
        sections = dict(re.findall(r"^##+ (.*?)\n(.*?)(?=^##|\Z)", text, re.DOTALL | re.MULTILINE))
        text = "".join(sections[heading] for heading in headings)
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
