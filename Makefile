PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# An old compiler, so that the stubs suit the oldest protobuf and grpcio that Baton supports.
PROTOC_VERSION := 1.62.3

# A host that has torch already can run `gpu-report` with its own Python, and nothing installed.
GPU_PYTHON ?= $(if $(wildcard .venv/.dev),$(BIN)/python,$(PYTHON))
GPU_PYTHON_VERSION ?= 3.12
OUT ?= build/gpu-report

.PHONY: run check test test-gpu gpu-report gpu-wheels chaos acceptance golden lint protos check-protos

run: .venv/.base
	exec $(BIN)/baton serve --prompt "The capital of France is" $(ARGS)

check: lint
	$(BIN)/pytest -q -m "not slow and not acceptance" tests/baton tests/deploy tests/gen_worker tests/router $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/pytest tests/gpu -m "" -rs $(ARGS)

gpu-report:
	$(if $(wildcard build/gpu-wheels/*.whl),$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --upgrade \
		--target build/gpu-site build/gpu-wheels/*.whl)
	PYTHONPATH=build/gpu-site:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.gpu.report --out $(OUT) $(PARTS)

# What images with torch usually lack, to take along to a host without a network.
gpu-wheels: | $(BIN)/pip
	rm -rf build/gpu-wheels
	$(BIN)/pip download --quiet --constraint constraints.txt --no-deps --only-binary :all: --dest build/gpu-wheels \
		--python-version $(GPU_PYTHON_VERSION) $(foreach glibc,17 28 31 34,--platform manylinux_2_$(glibc)_x86_64) \
		llguidance xxhash

chaos: .venv/.dev
	$(BIN)/pytest -m acceptance -rP tests/integration/cluster/test_chaos.py $(ARGS)

acceptance: .venv/.dev
	$(BIN)/pytest -m acceptance -rP $(ARGS)

# Records the replies that tests/golden lacks for this kind of processor and this version of the arithmetic.
golden: .venv/.dev
	$(BIN)/python -m tests.golden.record $(ARGS)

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
