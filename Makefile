PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TF_BIN := $(VENV)-tensorflow/bin

.PHONY: demo test lint docs crash-test gpu-test bench

demo: $(VENV)/.installed
	$(BIN)/estimator train configs/digits.yaml

test: $(VENV)/.installed-dev $(VENV)-tensorflow/.installed
	@$(BIN)/python -m compileall -q estimator monitors  # Hundreds of processes import them.
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
	OMP_NUM_THREADS=1 $(TF_BIN)/pytest -n 2 --dist worksteal tests/compat

# `make crash-test CASES=fsdp` runs one case.
crash-test: $(VENV)/.installed-dev $(VENV)-tensorflow/.installed
	TF_PYTHON=$(abspath $(TF_BIN))/python $(BIN)/python -m tests.crashtest.all_cases $(CASES)

# Our speed beside a hand-written loop's, and then the tests that need a GPU. Without one, it says so and fails.
gpu-test: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/pytest -rs -k gpu tests/backends tests/distribute/test_gpus.py

# One at a time, and on to the end even if one fails. `make bench BENCHMARKS=dnn` runs one.
BENCHMARKS ?= loop_overhead checkpoints checkpoint_scaling frozen remap resume read_csv tfrecord input_scaling dnn embeddings \
	torch_backend jax_backend tensorflow_backend lightning_step llama cluster fsdp virtual_workers quality tables serving
bench: $(VENV)/.installed-bench $(VENV)-tensorflow/.installed
	@status=0; for name in $(BENCHMARKS); do \
		TF_PYTHON=$(TF_BIN)/python $(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/. The docstrings are read, not imported, so it needs neither torch nor JAX.
docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-%: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@ $(VENV)/.installed

# TensorFlow has a venv of its own, as other libraries would import it if they found it, and the other tests prove that
# nothing else needs it. `make test VENV=.venv-old TENSORFLOW=tensorflow==2.19.*` tests the oldest version of the extra.
$(VENV)-tensorflow/.installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(TF_BIN)/pip install --quiet --editable '.[tensorflow,serve]' $(TENSORFLOW) pandas pytest pytest-xdist
	@touch $@
