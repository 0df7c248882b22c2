# Each target makes the virtual environment that it needs. Python 3.11 or later and g++ must be installed.

PYTHON ?= python3
VENV ?= .venv
RUN := $(VENV)/bin/python

# The NVIDIA driver's major version, if there is one. CUDA 13 needs 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -om1 '^[0-9]\+')
CUDA ?= $(if $(DRIVER),$(shell test $(DRIVER) -ge 580 && echo cuda13 || echo cuda12))

USER_ENV := $(VENV)/installed-$(or $(CUDA),cpu)
DEV_ENV := $(USER_ENV)-dev

.PHONY: demo test test-newest lint fuzz harnesses notebooks sanitize bench clean

demo: $(USER_ENV)
	$(RUN) -m fusetrace demo

test: $(DEV_ENV)
	$(RUN) -m pytest $(ARGS)

# The newest JAX needs Python 3.12 or later. First comes what a user gets from `pip install .`, with no extra.
NEWEST_PYTHON ?= python3.13
NEWEST := $(VENV)-newest
NEWEST_TESTS ?= $(patsubst %,tests/frontend/test_%.py,drop_in hijax plain_jax residuals switch) \
  tests/testing/test_each_element.py tests/passes/test_recomputation.py \
  tests/runtime/test_interrupts.py tests/runtime/test_setup.py \
  tests/runtime/test_driver.py::test_xla_captures_only_the_launches_of_loops
test-newest:
	$(NEWEST_PYTHON) -m venv --clear $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --no-compile .
	cd $(NEWEST) && for command in doctor cache demo; do bin/python -m fusetrace $$command || exit; done
	$(NEWEST)/bin/python -m pip install --quiet --no-compile '.[testing,nvrtc]' pytest pytest-xdist
	$(NEWEST)/bin/python -m pytest $(NEWEST_TESTS) $(ARGS)

lint: $(DEV_ENV)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

fuzz: $(DEV_ENV)
	$(RUN) -m fusetrace fuzz $(ARGS)

harnesses: $(DEV_ENV)
	$(RUN) -m tests.harnesses $(ARGS)

notebooks: $(DEV_ENV)
	$(RUN) -m tests.notebooks $(ARGS)

# Each buffer gets an allocation of its own, or else memcheck would see only the edges of JAX's pool.
# API errors are left out: fusetrace checks each of its own calls, and cuda-bindings asks an older driver for
# functions that it lacks. The sanitizer crashes or hangs when it follows child processes, so each batch of tests
# has one to itself; shuffling spreads the slow ones. Version 2025.3 also needs these XLA_FLAGS, even for plain JAX.
TOOLS ?= memcheck racecheck
JOBS ?= 4
SANITIZED ?= $(patsubst %,tests/passes/test_%.py,schedules matmul chains loops sorts)
sanitize: $(DEV_ENV)
	$(RUN) -c 'import jax, sys; jax.default_backend() == "gpu" or sys.exit("make sanitize needs a GPU, and JAX sees none")'
	listed=$$($(RUN) -m pytest --collect-only $(SANITIZED) $(ARGS) -n0 --verbosity=-1) || { echo "$$listed"; exit 1; }; \
	status=0; for tool in $(TOOLS); do \
	  echo "$$listed" | grep :: | shuf | \
	  XLA_PYTHON_CLIENT_ALLOCATOR=platform XLA_FLAGS="--xla_gpu_autotune_level=0 --xla_gpu_cublas_fallback=false" \
	  xargs -d '\n' -n 16 -P $(JOBS) compute-sanitizer --tool $$tool --kernel-name kns=fusetrace \
	    --report-api-errors no --target-processes application-only --print-limit 0 --error-exitcode 1 \
	    $(RUN) -m pytest -q $$(test $$tool = racecheck && echo --every-lane-arrives) $(ARGS) -n0 || status=1; \
	done; exit $$status

bench: $(DEV_ENV)
	$(RUN) -m benchmarks $(or $(ARGS),workloads)

clean:
	rm -rf $(VENV) $(NEWEST) build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(USER_ENV): pyproject.toml | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --editable '.$(if $(CUDA),[$(CUDA)])'
	@touch $@

$(DEV_ENV): pyproject.toml | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --editable '.[dev,$(or $(CUDA),nvrtc)]'
	@touch $@ $(USER_ENV)
