PYTHON ?= python3
BENCHMARKS ?= images sources tokens concat fields processes budget video flow watching training tables pool weights zero svm pipelines remote regressions
KERNEL_TESTS = tests/transforms tests/loader/test_fields.py tests/loader/test_clips.py \
	$(addprefix tests/media/test_,flow.py jpeg_crop.py png.py resample.py)

.PHONY: demo test test-bounds test-peers lint reference peers bench gpu-check

demo: .venv/installed
	.venv/bin/forebay demo

# xdist would leave the files with the fewest tests to the end, and those take the longest.
test: .venv/developing
	OMP_NUM_THREADS=1 .venv/bin/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m "not alone"
	.venv/bin/pytest -m alone

# The kernels' tests again, with every index checked. The fuzzer shares this cache.
test-bounds: .venv/developing
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=tests/__pycache__/checked OMP_NUM_THREADS=1 .venv/bin/pytest $(KERNEL_TESTS)

# torchvision needs another torch, and so another environment.
test-peers: .venv-peers/installed
	.venv-peers/bin/pytest tests/peers

lint: .venv/developing
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

reference: .venv/developing
	.venv/bin/python tests/surface.py

peers: .venv-peers/benchmarking

bench: peers
	status=0; for name in $(BENCHMARKS); do .venv-peers/bin/python benchmarks/$$name.py || status=1; done; exit $$status

# With the Python at hand, which needs a CUDA build of torch, torchvision, pytest and hypothesis.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'There is no GPU.')"
	export PYTHONPATH=src:$$PYTHONPATH; $(PYTHON) -m pytest -q tests/gpu; tested=$$?; $(PYTHON) benchmarks/gpu.py && exit $$tested

.venv/installed: pyproject.toml requirements/run.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile -r requirements/run.txt -e .
	touch $@

.venv/developing: .venv/installed requirements/dev.txt
	.venv/bin/pip install --quiet --no-compile -r requirements/dev.txt
	touch $@

.venv-peers/installed: pyproject.toml requirements/vision.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-compile -r requirements/vision.txt -e .
	touch $@

.venv-peers/benchmarking: .venv-peers/installed requirements/peers.txt
	.venv-peers/bin/pip install --quiet -r requirements/peers.txt
	touch $@
