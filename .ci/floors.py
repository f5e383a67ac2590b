"""Prints the lowest versions that pyproject.toml allows, of plait's requirements and of the extras named."""

import re
import sys
from pathlib import Path

for name in "dependencies", *sys.argv[1:]:  # Python 3.10 has no tomllib
    listed = re.search(rf"^{name} = \[(.*?)\]$", Path("pyproject.toml").read_text(), re.MULTILINE | re.DOTALL)
    print(*(f"{package}=={floor}" for package, floor in re.findall(r'"([\w.-]+)>=([\d.]+)', listed[1])))
