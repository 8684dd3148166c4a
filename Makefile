PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# Some tests and the benchmarks read GSM8K, Multi30k, NTREX and Megatron's files from $(DRIVETRAIN_TEST_DATA)/data, if that is set.
export DRIVETRAIN_TEST_DATA ?= $(if $(wildcard ../shared/data/gsm8k),$(abspath ../shared))

.PHONY: demo almanac shapes calculator judge test models layouts chaos lint format docs bench gpu-check planning precision faults loading resuming host-work sharing roles links hosts scaling indexing converting install-check record-scorers

demo: $(READY)
	$(BIN)/python examples/captain/demo.py

almanac: $(READY)
	$(BIN)/python examples/almanac/demo.py

shapes: $(READY)
	$(BIN)/python examples/shapes/demo.py

calculator: $(READY)
	$(BIN)/python examples/calculator/demo.py

judge: $(READY)
	$(BIN)/python examples/judge/demo.py

# Tiny models gain nothing from a second thread, so two tests run at once. Many start Python anew, and read its bytecode.
test: $(READY)
	$(BIN)/python -m compileall -q src tests
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

models: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.model.sweep $(ARGS)

layouts: $(READY)
	$(BIN)/pytest --slow tests/parallel/test_layouts.py tests/parallel/test_rollouts.py tests/engine/test_objectives.py $(ARGS)

chaos: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --slow --verbose --capture=no --show-capture=no tests/launch/test_chaos.py -k five $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

docs: $(READY)
	$(BIN)/python -m drivetrain.cli.reference > docs/reference/config.md

bench: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

# It installs nothing, since a machine with a GPU may have no network. Without .venv it uses $(PYTHON)'s packages.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

planning: $(READY)
	$(BIN)/python benchmarks/planning.py $(ARGS)

precision: $(READY)
	$(BIN)/python benchmarks/precision.py $(ARGS)

faults: $(READY)
	$(BIN)/python benchmarks/faults.py $(ARGS)

loading: $(READY)
	$(BIN)/python benchmarks/loading.py $(ARGS)

resuming: $(READY)
	$(BIN)/python benchmarks/resuming.py $(ARGS)

host-work: $(READY)
	$(BIN)/python benchmarks/host_work.py $(ARGS)

sharing: $(READY)
	$(BIN)/python benchmarks/sharing.py $(ARGS)

# These two need root, and are to be run in a network namespace that has only loopback.
hosts: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --slow -m cluster --verbose tests/launch tests/training/test_roles.py tests/remote $(ARGS)

links: $(READY)
	$(BIN)/python benchmarks/links.py $(ARGS)

roles: $(READY)
	$(BIN)/python benchmarks/roles.py $(ARGS)

scaling: $(READY)
	$(BIN)/python benchmarks/scaling.py $(ARGS)

indexing: $(READY)
	$(BIN)/python benchmarks/indexing.py

converting: $(READY)
	$(BIN)/python benchmarks/converting.py $(ARGS)

install-check: $(READY)
	tests/install_check.sh

record-scorers:
	PYTHON=$(PYTHON) tests/metrics/record.sh

include experiments/multi30k/targets.mk

# The tests also load exports with transformers 4, which cannot be installed beside 5.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	$(BIN)/pip install --quiet --no-warn-conflicts --upgrade --target .venv/transformers4 transformers==4.57.6 jinja2
	touch $@
