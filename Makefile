PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test test-slow test-hosts test-frameworks test-gpu gpu-kit test-versions check bench bench-gpu bench-peers soak

setup: $(READY)

# Every test process imports torch, which is three times slower without compiled bytecode.
$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable . --group dev
	touch $@

demo: $(READY)
	$(BIN)/otel-train demo

# Most tests wait for sleeping jobs, so there are more workers than a small machine has cores.
test: $(READY)
	$(BIN)/pytest -n 5 --dist worksteal

# One at a time: four simulated GPUs need the cores for their hosts.
test-slow: $(READY)
	$(BIN)/pytest -m slow

test-hosts: $(READY)
	$(BIN)/pytest -m hosts -rs tests/hosts

# Oumi pins older versions of torch and TRL, so it has an environment of its own.
test-frameworks: .venv-trainers/.ready .venv-oumi/.ready
	.venv-trainers/bin/pytest -m trainers -rs tests/trainers --ignore tests/trainers/test_oumi.py
	.venv-oumi/bin/pytest -m trainers tests/trainers/test_oumi.py

.venv-%/.ready: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* --compile-bytecode --editable . --group $*
	touch $@

test-gpu: $(READY)
	$(BIN)/pytest -m gpu -rs tests/gpu

# For a GPU machine without a network. KIT takes `--python 3.13` or `--machine aarch64`.
gpu-kit: $(READY)
	$(BIN)/python kit/build.py $(KIT)

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	for name in step calls driver model inspection capture limits exchange sampling diagnosis advice sound gate report profiles runs watch; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu

# The peers pin other versions of our dependencies, and one of them needs Python 3.13.
bench-peers: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python 3.13 .venv-peers
	$(BIN)/uv pip install --quiet --python .venv-peers --compile-bytecode --editable . --group peers
	.venv-peers/bin/python -m benchmarks.peers

soak: $(READY)
	$(BIN)/python -m benchmarks.soak

# The tests on the oldest Python and packages that pyproject.toml allows, and on torch 2.11.
# Tests of the simulated NCCL skip there, as it needs torch 2.16.
TESTS ?= tests
test-versions: .venv-oldest/.pinned .venv-torch2.11/.pinned
	status=0; for venv in $(^D); do \
		$$venv/bin/pytest -n 3 --dist worksteal -m 'not stack and not hosts and not trainers' \
			$(TESTS) || status=1; \
	done; exit $$status

.venv-oldest/.pinned: VERSION = 3.10
.venv-oldest/.pinned: PINS = sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml
.venv-torch2.11/.pinned: VERSION = 3.12
.venv-torch2.11/.pinned: PINS = echo 'torch==2.11.*'
.venv-%/.pinned: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(VERSION) $(@D)
	$(PINS) > $(@D)/pins
	$(BIN)/uv pip install --quiet --python $(@D) --compile-bytecode --editable . --group test \
		--constraints $(@D)/pins
	touch $@

-include collector/stack.mk
