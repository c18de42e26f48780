# Each target does its own set-up: a virtual environment, pinned packages and the native build.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# torch's CUDA build, in an environment of its own, over the simulated driver.
CUDA_VENV := .venv-cuda
CUDA_TORCH := torch==2.14.1
SIMULATED := tests/gpu/simulate $(CUDA_VENV)/bin/python $(CUDA_VENV)/bin/python
STRESS := PYTHONPATH=tests $(BIN)/python tests/stress
NATIVE := $(shell find memory device_contexts -name '*.pyx' -o -name '*.pxd' -o -name '*.[ch]pp')

.PHONY: run run-model test test-container test-cuda test-versions test-upstream lint docs bench bench-calls \
	bench-models bench-threads bench-resident bench-pool bench-cuda bench-job bench-loaders \
	bench-engine bench-generate bench-churn bench-fit bench-report bench-mallocs stress stress-short dist dist-check gpu gpu-rehearsal clean

run: $(VENV)/built
	$(BIN)/python examples/framework_core.py $(ARGS)

run-model: $(VENV)/built $(VENV)/extra-models
	$(BIN)/python examples/framework_core.py --model distilbert/distilgpt2 $(ARGS)

test: $(VENV)/built $(VENV)/extra-test
	$(BIN)/python -m pytest --numprocesses=auto --dist=worksteal $(ARGS)

# A guest for each version of cgroups. It reads the checkout, and cannot write .pyc files.
test-container: $(VENV)/built $(VENV)/extra-test
	$(BIN)/python -m compileall -q memory _device_memory
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadgroup tests/container $(ARGS)

test-cuda: $(VENV)/built $(CUDA_VENV)/base
	$(SIMULATED) -m pytest tests/gpu $(ARGS)

# The oldest Python gets the oldest torch that we claim, and the others the newest.
VERSIONS ?= 3.11 3.12 3.13 3.14 3.15
BY_PYTHON := $(addprefix tests/,interface/test_pythons.py interface/test_signals.py \
	interface/test_handles.py services/test_tags.py hooks/test_refusals.py \
	recording/test_recording.py recording/test_sampler.py project/test_patches.py)
BY_TORCH ?= $(addprefix tests/,interface/test_exports.py services/test_sleep.py \
	recording/test_census.py loader)
test-versions: $(VENV)/extra-dev
	failed=0; for version in $(VERSIONS); do \
		if [ $$version = 3.11 ]; then torch='torch==2.10.*'; else torch=torch; fi; \
		EXTRA=test-core .ci/other-python $$version "$$torch" -q $(BY_PYTHON) $(BY_TORCH) $(ARGS) || failed=1; \
	done; exit $$failed

# NumPy's tests of its allocator hooks build an extension, with meson and ninja.
test-upstream: $(VENV)/built $(VENV)/extra-test $(VENV)/extra-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python tests/upstream/compare.py $(ARGS)

lint: $(VENV)/built $(VENV)/extra-test $(VENV)/extra-models $(VENV)/extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(filter %.pyx %.pxd,$(NATIVE))
	$(BIN)/clang-format --dry-run --Werror $(filter %pp,$(NATIVE)) tests/native/*pp bench/*.cpp \
		tests/gpu/driver/*
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/built
	$(BIN)/python docs/reference.py

# One after the other, even under -j. A missed target fails it, once all have run.
bench:
	$(MAKE) -j1 --keep-going bench-models bench-resident bench-loaders bench-pool bench-calls \
		bench-threads bench-job bench-cuda bench-engine bench-generate bench-churn bench-fit bench-report

bench-calls: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python -m pytest bench -q $(ARGS)

bench-cuda: $(VENV)/built $(CUDA_VENV)/base
	$(SIMULATED) bench/gpu.py

bench-models: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/allocators.py $(ARGS)

bench-threads: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/threads.py $(ARGS)

bench-resident: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/resident.py $(ARGS)

bench-loaders: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/loaders.py $(ARGS)

bench-engine: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/engine.py

bench-generate: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/generate.py $(ARGS)

bench-churn: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/churn.py $(ARGS)

bench-fit: $(VENV)/built $(VENV)/extra-bench $(VENV)/extra-test
	$(BIN)/python -m compileall -q memory _device_memory
	$(BIN)/python bench/fit.py $(ARGS)

bench-report: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/findings.py; met=$$?; $(BIN)/python bench/verdicts.py && exit $$met

bench-job: $(VENV)/built $(VENV)/extra-bench $(VENV)/extra-test
	$(BIN)/python bench/job.py $(ARGS)

bench-pool: $(VENV)/built $(VENV)/extra-bench
	$(BIN)/python bench/lock_hold.py; held=$$?; $(BIN)/python bench/packing.py $(TRACES) && exit $$held

# conda-forge's builds of two peers, which are years newer than Debian's. Any conda will do.
CONDA ?= micromamba
bench-mallocs:
	$(CONDA) create --yes --prefix build/mallocs --channel conda-forge 'mimalloc>=3' gperftools

stress: $(VENV)/built $(VENV)/extra-test
	$(STRESS)/operations.py $(ARGS)
	$(STRESS)/interrupts.py
	$(STRESS)/shared_blocks.py --seconds 120
	$(STRESS)/loader_kills.py --kills 1000
	$(STRESS)/spilling.py --seconds 120
	$(BIN)/python -m pytest -q tests/container -k disk_that_fills
	HYPOTHESIS_PROFILE=long $(BIN)/python -m pytest -q tests/project/test_fuzz.py tests/allocators/test_failures.py \
		tests/allocators/test_pool_model.py tests/interface/test_differential.py \
		tests/services/test_sparse.py tests/services/test_headroom.py
	.ci/sanitize $(BIN)/python

stress-short: $(VENV)/built $(VENV)/extra-test
	$(STRESS)/operations.py --operations 300000 --forks 12
	$(STRESS)/interrupts.py --signals 500
	$(STRESS)/shared_blocks.py --seconds 15
	$(STRESS)/loader_kills.py --kills 250
	$(STRESS)/spilling.py --seconds 8
	.ci/sanitize $(BIN)/python tests/interface/test_handles.py tests/backends/test_streams.py tests/allocators/test_debug.py \
		tests/shared/test_shared.py tests/allocators/test_pool_model.py tests/services/test_sparse.py \
		tests/allocators/test_device_pages.py

# The wheel has ready shims for the torch of the two environments, and of any in TORCH_PYTHONS.
dist: $(VENV)/built $(VENV)/extra-dev $(CUDA_VENV)/base
	.ci/dist $(BIN)/python $(BIN)/python $(CUDA_VENV)/bin/python $(TORCH_PYTHONS)

dist-check: dist
	.ci/dist-check $(BIN)/python $(CUDA_VENV)/bin/python wheel $(ARGS)

# For a GPU machine: it uses the packages that $(PYTHON) has, and needs no network.
gpu:
	$(PYTHON) tests/gpu/run_all.py $(ARGS)

gpu-rehearsal: $(CUDA_VENV)/base
	$(SIMULATED) tests/gpu/run_all.py $(ARGS)

clean:
	rm -rf $(VENV) $(CUDA_VENV) build dist *.egg-info memory/_native/*.so device_contexts/*.so

$(VENV)/base: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch setuptools wheel Cython
	touch $@

# The native modules do not depend on torch's build, so it uses those of the main environment.
$(CUDA_VENV)/base: constraints.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt > $@.txt
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile --constraint $@.txt $(CUDA_TORCH) \
		attrs Cython numpy psutil pytest rich scipy setuptools
	touch $@

$(VENV)/built: $(VENV)/base pyproject.toml setup.py $(NATIVE)
	$(INSTALL) --no-build-isolation --editable .
	touch $@

# An extra's packages, without building the project again.
$(VENV)/extra-%: $(VENV)/base pyproject.toml
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*project["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@
