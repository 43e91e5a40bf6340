PYTHON ?= python3
# The figures in docs/benchmarks.md. A name is a script, and after its colons come the parts to run.
BENCHMARKS ?= pipelines images:peers whole_step:short pool:deep zero video:sizes:clips \
	svm:peers:small:linear:hard:scikit_learn chats fine_tuning tokens:warm albumentations_recipes \
	processors:resnet:clip dense in_place parquet remote updating budget:rereading flow:clips:rows \
	tables first_batch:first_batch
ALL_BENCHMARKS = $(filter-out chart convergence gallery gpu report_picture,$(basename $(notdir $(shell grep -l '^if __name__' benchmarks/*.py))))
KERNEL_TESTS = tests/transforms tests/loader/test_fields.py tests/loader/test_clips.py \
	$(addprefix tests/media/test_,flow.py jpeg_crop.py png.py resample.py)

PYTEST = OMP_NUM_THREADS=1 .venv/bin/pytest
# tests/conftest.py forms the groups and orders them.
IN_GROUPS = --dist loadgroup --no-loadscope-reorder
ON_ALL_CORES = -n auto --maxprocesses 4 $(IN_GROUPS)
# Collecting every file would take longer than some of these tests do.
files_marked = $(sort $(shell grep -rl --include='test_*.py' 'mark\.$(1)' tests))

# Many tests start a Python of their own, which would otherwise compile torch's source each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-bounds test-peers lint reference peers bench bench-all gpu-check

demo: .venv/installed
	.venv/bin/forebay demo

# The tests that are marked `alone` run last, in two workers, of which one mostly sleeps.
test: .venv/developing
	$(PYTEST) $(ON_ALL_CORES) -m "not alone and not long"
	$(PYTEST) -n 2 $(IN_GROUPS) -m "alone and not long" $(call files_marked,alone)

test-long: .venv/developing
	$(PYTEST) $(ON_ALL_CORES) -m long $(call files_marked,long)

# The kernels' tests again, with every index checked. The fuzzer shares this cache.
test-bounds: .venv/developing
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=tests/__pycache__/checked $(PYTEST) $(KERNEL_TESTS)

# torchvision needs another torch, and so another environment.
test-peers: .venv-peers/installed
	OMP_NUM_THREADS=1 .venv-peers/bin/pytest tests/peers

lint: .venv/developing
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

reference: .venv/developing
	.venv/bin/python tests/surface.py

peers: .venv-peers/benchmarking

bench: peers
	status=0; for name in $(BENCHMARKS); do .venv-peers/bin/python benchmarks/$$(echo $$name: | sed 's/:/.py /; y/:/ /') || status=1; done; exit $$status

bench-all:
	$(MAKE) bench BENCHMARKS="$(ALL_BENCHMARKS)"

# This uses the Python at hand. docs/gpu.md lists the packages that it needs.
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
