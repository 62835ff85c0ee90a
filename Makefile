PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# `make test-torch TORCH=2.11.0` runs these on that torch, in a virtual environment of its own.
ENGINE_TESTS := tests/compat tests/values tests/replay tests/rows/loss/test_row_functions.py \
	$(patsubst %,tests/trace/test_%.py,functions foreign casts)
TORCH ?= 2.14.1
TORCH_VENV := $(VENV)/torch-$(TORCH)

# The simulated card needs a CUDA build of torch. `make test-card CARD_VENV=path` takes any
# environment that has one, as it is.
CARD_TORCH := 2.14.1
CARD_VENV ?= $(VENV)/torch-$(CARD_TORCH)
CARD_PYTHON := $(CARD_VENV)/bin/python
CARD := PATH="$(abspath $(CARD_VENV))/bin:$$PATH" tests/card/run
CARD_INSTALL := $(CARD_PYTHON) -m pip install -q --no-compile -c requirements-dev.txt \
	torch==$(CARD_TORCH)
WORKERS ?= 2
CARD_PYTEST := $(CARD) --numbers --count 2 python -m pytest -q -n $(WORKERS) --dist worksteal
# By name, because collecting the other files would import libraries that this environment lacks.
CUDA_TESTS = $(sort $(shell grep -rl --include='test_*.py' 'mark\.cuda' tests))

# The oldest libraries that docs/training-modes.md names, and what they need of their time.
OLDEST := transformers==4.51.0 accelerate==1.6.0 diffusers==0.33.0 peft==0.15.0 \
	datasets==3.6.0 tokenizers==0.21.4 huggingface_hub==0.30.2
OLDEST_DIR := $(VENV)/oldest

.PHONY: demo demo-card test test-oldest test-torch install-torch remove-torch test-card build-card \
	test-gpu lint

# By default torch's threads spin while they wait, so one busy core slows every kernel severalfold.
demo: $(READY)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python benchmarks/demo.py

demo-card:
	$(CARD_PYTHON) benchmarks/demo_card.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-oldest: $(OLDEST_DIR)/.ready
	OMP_NUM_THREADS=1 PYTHONPATH=$(OLDEST_DIR):src:tests:benchmarks \
		$(BIN)/python -m relight run --budget min tests/programs/switches.py

test-torch: install-torch
	$(TORCH_VENV)/bin/python -m pytest -q -n 2 --dist worksteal $(ENGINE_TESTS)

install-torch: $(TORCH_VENV)/.ready

remove-torch:
	rm -rf $(TORCH_VENV)

# The engine's tests change the default tensor type, so they get a run of their own.
test-card: build-card
	status=0; \
	$(CARD_PYTEST) -m cuda $(CUDA_TESTS) || status=1; \
	$(CARD_PYTEST) -m "not cuda" -p on_cuda $(ENGINE_TESTS) tests/trace/test_same_numbers.py \
		|| status=1; \
	$(CARD) --card 4090 python -m pytest -q -n $(WORKERS) tests/card/test_real_sizes.py \
		|| status=1; \
	exit $$status

build-card:
	$(CARD) true

ifeq ($(origin CARD_VENV),file)
build-card: $(CARD_VENV)/.card-ready
demo-card: $(CARD_VENV)/.demo-ready

$(CARD_VENV)/.card-ready: pyproject.toml requirements-dev.txt requirements-card.txt
	$(MAKE) install-torch TORCH=$(CARD_TORCH)
	$(CARD_INSTALL) -r requirements-card.txt
	touch $@

$(CARD_VENV)/.demo-ready: $(CARD_VENV)/.card-ready
	$(CARD_INSTALL) datasets trl
	touch $@
endif

# A GPU is rare, so a failure stops nothing that comes after it. The limits keep it to ten minutes.
WITHIN := timeout --verbose --foreground --signal INT --kill-after 10
test-gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'this needs a CUDA device'"
	status=0; \
	$(WITHIN) 330 $(BIN)/python -m pytest -q -m cuda -rsfE --no-fold-skipped || status=1; \
	$(WITHIN) 220 $(BIN)/python benchmarks/card.py h100 --quantize --ways fast --budgets 2GiB auto \
		|| status=1; \
	exit $$status

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# torch goes first and alone, so that no other package chooses its version. timm and torchvision
# go in a folder of their own: beside a CPU-only torch, torchvision breaks importing transformers.
# venv fails if its folder appears while it starts, and install-torch may be making it just then.
$(READY): pyproject.toml requirements-dev.txt
	mkdir -p $(VENV)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/vision timm==1.0.32 torchvision==0.28.0
	touch $@

$(OLDEST_DIR)/.ready: Makefile | $(READY)
	rm -rf $(OLDEST_DIR)
	$(BIN)/pip install -q --no-deps --no-compile --target $(OLDEST_DIR) $(OLDEST)
	touch $@

# Most of torch is never imported, so compiling all of it ahead would only cost time.
$(TORCH_VENV)/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install -q --no-compile -c requirements-dev.txt torch==$(TORCH) -e . \
		hypothesis peft pytest pytest-xdist transformers
	touch $@
