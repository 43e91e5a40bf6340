PYTHON ?= python3
BENCHMARKS ?= images budget flow watching

.PHONY: demo test lint peers bench

demo: .venv/installed
	.venv/bin/forebay demo

test: .venv/installed
	.venv/bin/pytest

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The systems that forebay is measured against need another torch, and so another environment.
peers: .venv-peers/installed

bench: peers
	status=0; for name in $(BENCHMARKS); do .venv-peers/bin/python benchmarks/$$name.py || status=1; done; exit $$status

.venv/installed: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -r requirements/dev.txt -e .
	touch $@

.venv-peers/installed: pyproject.toml requirements/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -r requirements/peers.txt -e .
	touch $@
