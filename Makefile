PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# An old compiler, so that the stubs suit the oldest protobuf and grpcio that Baton supports.
PROTOC_VERSION := 1.62.3

.PHONY: run test test-gpu chaos acceptance lint protos check-protos

run: .venv/.base
	exec $(BIN)/baton serve --prompt "The capital of France is" $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/pytest tests/gpu -m "" -rs $(ARGS)

chaos: .venv/.dev
	$(BIN)/pytest -m acceptance -rP tests/integration/test_chaos.py $(ARGS)

acceptance: .venv/.dev
	$(BIN)/pytest -m acceptance -rP $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

protos: .venv/protoc
	$(call protoc,.)

check-protos: .venv/protoc
	rm -rf build/protos && mkdir -p build/protos
	$(call protoc,build/protos)
	diff -r -x __init__.py -x __pycache__ build/protos/baton/v1 baton/v1

protoc = PYTHONPATH=.venv/protoc $(BIN)/python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) protos/baton/v1/*.proto

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) $(if $(TORCH_INDEX),--extra-index-url $(TORCH_INDEX)) torch
	$(PIP) --editable .
	@touch $@

.venv/.dev: .venv/.base
	$(PIP) --editable '.[dev]'
	@touch $@

.venv/protoc: | .venv/.base
	$(BIN)/pip install --quiet --no-deps --target $@ grpcio-tools==$(PROTOC_VERSION)
