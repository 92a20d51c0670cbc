# Every target sets up .venv first. Extra arguments go in ARGS: make train ARGS="data.root=my/data".
PYTHON ?= python3
NEWEST ?= 3.15
BIN := .venv/bin
# A process with one thread for each core: the tests' models are too small for more. ARGS=-n0 runs one process.
# They expect a CPU's recipe and results, so they see no GPU.
PYTEST = OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= $(1)/bin/python -m pytest -n logical --maxprocesses 4 --dist loadfile
PROJECT := -e ".[dev,heic,mlflow,onnx,serve,sweep,track,video,wandb]"
# Nothing is compiled. Hydra's parser, which is plain Python, has no wheel.
UV_INSTALL := $(BIN)/uv pip install --quiet --only-binary :all: --no-binary antlr4-python3-runtime

.DEFAULT_GOAL := help
.PHONY: help train test test-slow test-gpu test-newest test-lowest install lint bench gpu-report

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-11s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

train: .venv/.installed ## train the demo, or ARGS="data.root=DIR ..."
	$(BIN)/python train.py $(ARGS)

test: .venv/.installed ## run the tests; needs no network once installed
	$(call PYTEST,.venv) $(ARGS)

test-slow: .venv/.installed ## run the exhaustive tests
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -m "slow and not gpu" $(ARGS)

test-gpu: .venv/.installed ## run the tests that need CUDA
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-newest: $(BIN)/uv ## run the tests on the newest Python and libraries; NEWEST= takes another version, or a path
	$(BIN)/uv venv --quiet --clear --seed --python $(NEWEST) .venv-newest
	$(UV_INSTALL) --python .venv-newest $(PROJECT)
	$(call PYTEST,.venv-newest) $(ARGS)

test-lowest: $(BIN)/uv ## run the tests on the lowest versions that pyproject.toml allows
	$(BIN)/uv venv --quiet --clear --seed --python 3.11 .venv-lowest
	$(UV_INSTALL) --python .venv-lowest --resolution lowest-direct $(PROJECT)
	$(call PYTEST,.venv-lowest) $(ARGS)

install: .venv/.installed ## install into .venv, with every extra

lint: .venv/.installed ## check style (ruff) and types (mypy)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed ## time training and inference against torchvision
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-report: .venv/.installed ## try everything on this GPU, and write a page to send in
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "frcnn needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check uv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check $(PROJECT)
	@touch $@
