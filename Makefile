PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-gpu lint

demo: $(READY)
	$(BIN)/python benchmarks/demo.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'this needs a CUDA device'"
	$(BIN)/python -m pytest -q -m cuda
	$(BIN)/python benchmarks/frontier.py gpu-lora --peers stock every-layer --also auto
	$(BIN)/python benchmarks/frontier.py gpu-full --peers stock every-layer --also auto

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first and alone, so that no other package chooses its version. timm and torchvision
# go in a folder of their own: beside a CPU-only torch, torchvision breaks importing transformers.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/vision timm==1.0.32 torchvision==0.28.0
	touch $@
