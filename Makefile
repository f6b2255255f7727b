PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs crash-test bench

demo: $(VENV)/.installed
	$(BIN)/estimator train configs/digits.yaml

test: $(VENV)/.installed-dev
	@$(BIN)/python -m compileall -q estimator monitors  # Hundreds of processes import them.
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# `make crash-test CASES=fsdp` runs one case.
crash-test: $(VENV)/.installed-dev
	$(BIN)/python -m tests.crashtest.all_cases $(CASES)

# One at a time, and on to the end even if one fails. `make bench BENCHMARKS=dnn` runs one.
BENCHMARKS ?= loop_overhead import_time checkpoints checkpoint_scaling attributes frozen tfrecord input_scaling input_checksum read_csv \
	dnn embeddings mixed_table trees hashing remap torch_backend lightning_step transformers_step jax_backend cluster fsdp virtual_workers quality tables serving
bench: $(VENV)/.installed-bench $(VENV)-tensorflow/.installed
	@status=0; for name in $(BENCHMARKS); do \
		TF_PYTHON=$(VENV)-tensorflow/bin/python $(BIN)/python benchmarks/$$name.py || status=1; \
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

# TensorFlow is a peer in one benchmark. It has a venv of its own, as other libraries would import it if they found it.
$(VENV)-tensorflow/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet tensorflow-cpu
	@touch $@
