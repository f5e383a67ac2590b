PYTHON ?= python3

.PHONY: demo quick test test-tokenizers lint test-install bench

demo: .venv-demo/ready
	.venv-demo/bin/plait demo

test: .venv/ready
	.venv/bin/pytest -n 2 --dist loadfile $(ARGS)

# Collecting tests/torch alone would take seconds, and all of it is slow.
quick: .venv/ready
	.venv/bin/pytest -n 2 --dist loadfile -m "not slow and not network" --ignore tests/torch $(ARGS)

# transformers holds .venv on tokenizers 0.23, so 1.0 has an environment of its own. The oldest is then laid over that.
test-tokenizers: .venv-tokenizers/ready
	.venv-tokenizers/bin/pytest tests/tokenizers -m "not transformers"
	.venv-tokenizers/bin/pip install --quiet --no-deps --upgrade --target .venv-tokenizers/oldest tokenizers==0.22.0
	PYTHONPATH=$(CURDIR)/.venv-tokenizers/oldest .venv-tokenizers/bin/pytest tests/tokenizers -m "not transformers and not slow" -k "not fastokens"

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports

test-install: .venv/ready
	bash .ci/install

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)
ifndef ARGS
	for script in storage prepare scale; do .venv-bench/bin/python benchmarks/$$script.py || exit; done
endif

.venv-demo/ready: PACKAGES = -e .
.venv/ready: PACKAGES = -e ".[tokenizers,s3,ray,images,audio]" -r requirements-dev.txt "tokenizers<1"
.venv-tokenizers/ready: PACKAGES = -e ".[fastokens]" "tokenizers>=1" hypothesis pytest tiktoken
.venv-bench/ready: PACKAGES = -e ".[fastokens,s3]" psutil

%/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
