# Each target sets up what it needs in .venv. .ci/run lists the system packages for test-all.
PYTHON ?= python3
BIN := .venv/bin
DEMO := build/demo
PIP := $(BIN)/python -m pip install --quiet
RUN := PATH="$(CURDIR)/$(BIN):$$PATH"
CORE := $(shell find runtime/include runtime/src runtime/host -type f) cffi_build.py pyproject.toml
C_FILES = $(shell git ls-files '*.c' '*.h' '*.inc' '*.cpp' '*.hpp')

.PHONY: demo test test-all test-ort lint bench firmware clean

demo: .venv/core
	$(BIN)/python examples/digits_files.py $(DEMO)
	$(BIN)/firmstep train $(DEMO)/net.onnx $(DEMO)/train.csv --label digit --loss cross_entropy \
	    --budget 128KiB --batch-size 16 --epochs 10 --lr 0.01 --schedule cosine \
	    --validation $(DEMO)/test.csv --plot $(DEMO)/curves.png --force
	$(BIN)/firmstep eval $(DEMO)/net.trained.onnx $(DEMO)/test.csv

test: .venv/core
	$(RUN) pytest tests/core

test-all: .venv/core .venv/frameworks test-ort
	$(RUN) pytest tests

test-ort: .venv-ort/ready
	.venv-ort/bin/pytest tests/ort_adapter/runtime

# Seconds for each fuzzer.
FUZZ_SECONDS ?= 600

.PHONY: fuzz coverage

fuzz: .venv/core .venv/frameworks
	$(PIP) --editable '.[fuzz]'
	PYTHON=$(BIN)/python tests/fuzz/run.sh $(FUZZ_SECONDS)
	$(BIN)/python tests/fuzz/random_models.py torch $(FUZZ_SECONDS)
	$(BIN)/python tests/fuzz/random_models.py onnx $(FUZZ_SECONDS)

coverage: .venv/core .venv/frameworks
	$(RUN) python tests/branch_coverage.py

lint: .venv/core .venv/frameworks
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/python tests/c_layers.py

bench: .venv/core .venv/frameworks .venv-ort/ready
	$(PIP) --editable '.[bench]'
	for name in engine_step engine_calls engine_budget language_model optimizers overheads; do \
	    $(RUN) python benchmarks/$$name.py || exit; \
	done

firmware: .venv/frameworks
	$(MAKE) -C examples/firmware PYTHON="$(CURDIR)/$(BIN)/python"
	$(BIN)/python benchmarks/firmware.py
	$(BIN)/python benchmarks/firmware_training.py

clean:
	rm -rf .venv* build dist python/firmstep/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An editable install keeps running the old C until it is installed again.
.venv/core: $(CORE) | $(BIN)/python
	$(PIP) --editable '.[test]'
	touch $@

# torch comes first, so that no other package picks its version.
.venv/frameworks: pyproject.toml | .venv/core
	$(PIP) torch==2.13.0
	$(PIP) --editable '.[all,lint]'
	touch $@

# ONNX Runtime Training lives apart, since it cannot load the graphs that a current onnx writes.
# It imports torch without declaring it. Both installs build one extension, so they take turns.
.venv-ort/ready: $(CORE) | .venv/core
	$(PYTHON) -m venv .venv-ort
	.venv-ort/bin/pip install --quiet torch==2.13.0 onnxruntime-training-cpu==1.19.2 onnx==1.16.2 \
	    pytest hypothesis --editable '.[ort]'
	touch $@
