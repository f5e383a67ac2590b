PYTHON ?= python3
PYTHON_OLDEST ?= python3.10
PYTHON_NEWEST ?= python3.15

.PHONY: demo quick test test-browser test-tokenizers test-floors test-newest lint test-install bench

demo: .venv-demo/ready
	.venv-demo/bin/plait demo

# Hundreds of tests start a process, which would compile plait anew where PYTHONDONTWRITEBYTECODE is set.
test: .venv/ready
	.venv/bin/python -m compileall -q src
	.venv/bin/pytest -n 2 --dist loadfile -m "not browser" $(ARGS)

# These need Chromium. Every other test needs only Python.
test-browser: .venv/ready
	.venv/bin/pytest tests/analysis -m browser $(ARGS)

# Collecting tests/torch alone would take seconds, and all of it is slow.
quick: .venv/ready
	.venv/bin/pytest -n 2 --dist loadfile -m "not slow and not network and not browser" --ignore tests/torch $(ARGS)

# transformers holds .venv on tokenizers 0.23, so 1.0 has an environment of its own. The oldest is then laid over that.
test-tokenizers: .venv-tokenizers/ready
	.venv-tokenizers/bin/pytest tests/tokenizers -m "not transformers"
	.venv-tokenizers/bin/pip install --quiet --no-deps --upgrade --target .venv-tokenizers/oldest tokenizers==0.22.0
	PYTHONPATH=$(CURDIR)/.venv-tokenizers/oldest .venv-tokenizers/bin/pytest tests/tokenizers -m "not transformers and not slow" -k "not fastokens"

# The core: the quick tests that need no framework.
CORE = tests/test_golden.py tests/core tests/plan tests/formats tests/sources tests/ops tests/loader tests/runtime tests/prepare \
	tests/recipe tests/tokenizers -m "not slow and not network and not transformers"
STORAGE = tests/io/test_filesystems.py tests/io/test_hub.py tests/io/test_locks.py -m "not cloud"

test-floors: .venv-floors/ready
	.venv-floors/bin/pytest -n 2 --dist loadfile $(CORE)
	.venv-floors/bin/pytest -n 2 $(STORAGE)
	.venv-floors/bin/pytest -n 2 tests/media/test_images.py tests/media/test_audio.py -m "not slow"

test-newest: .venv-newest/ready
	.venv-newest/bin/pytest -n 2 --dist loadfile $(CORE)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

test-install: .venv/ready
	bash .ci/install

bench: .venv-bench/ready $(if $(ARGS),,.venv-samplers/ready)
	.venv-bench/bin/python -m benchmarks $(ARGS)
ifndef ARGS
	for script in storage prepare scale joins prompt_pool; do .venv-bench/bin/python -m benchmarks.$$script || exit; done
	.venv-samplers/bin/python -m benchmarks.batches
endif

.venv-demo/ready: PACKAGES = -e .
.venv/ready: PACKAGES = -e ".[tokenizers,s3,ray,images,audio]" -r requirements-dev.txt "tokenizers<1"
.venv-tokenizers/ready: PACKAGES = -e ".[fastokens]" "tokenizers>=1" hypothesis pytest tiktoken
.venv-bench/ready: PACKAGES = -e ".[fastokens,s3,images,audio]" psutil
# Lhotse imports urllib3 without declaring it.
.venv-samplers/ready: PACKAGES = -e . torch==2.13.0 datasets lhotse==1.33.0 urllib3 sentence-transformers==6.3.0

CORE_TOOLS = hypothesis psutil pytest pytest-xdist
# boto3 is the release that fits aiobotocore's floor. Left to itself, pip searches for many minutes.
.venv-floors/ready: override PYTHON = $(PYTHON_OLDEST)
.venv-floors/ready: PACKAGES = -e ".[tokenizers]" $$($(PYTHON) .ci/floors.py s3 hf tiktoken images audio) $(CORE_TOOLS) \
	boto3==1.35.16 "moto[s3]" flask flask-cors pyftpdlib universal-pathlib
.venv-newest/ready: override PYTHON = $(PYTHON_NEWEST)
.venv-newest/ready: PACKAGES = -e ".[tokenizers,tiktoken]" $(CORE_TOOLS)

%/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
