MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
FLAGS ?= --quantization int4
RELEASE ?= f998260
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find kernels -name '*.[ch]')

.PHONY: install serve test lint e2e e2e-upgrade demo demo-down gpu-compile gpu-check images push proto constraints

install: .venv/installed

# An editable install also compiles the native kernels.
.venv/installed: pyproject.toml setup.py constraints.txt tests/support/published.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target .venv/published -r tests/support/published.txt
	touch $@

serve: install
	exec $(BIN)/quantserve serve $(MODEL) $(FLAGS)

# A worker has one thread, and often waits for a server, so there is one more than the cores.
# Bytecode is kept, or each of the many processes that tests start would compile the source again.
test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses $$(($$(env -u OMP_NUM_THREADS nproc) + 1)) \
		--maxprocesses 8 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: install
	e2e/run.sh $(ARGS)

# Apart from `make e2e`, since it needs git's history.
e2e-upgrade: install
	e2e/run.sh upgrade $(RELEASE)

demo: install
	e2e/run.sh demo

demo-down:
	e2e/run.sh demo down

gpu-compile: install
	env -u TRITON_INTERPRET $(BIN)/python -m tests.gpu.compile_kernels

# Installs nothing, so that it runs on a machine with torch and no network.
gpu-check:
	PYTHONPATH=.:kernels:worker $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

images:
	images/build.sh build

push:
	images/build.sh push

proto: install
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto --grpc_python_out=proto \
		proto/quantserve_proto/*.proto

# Pins what is installed now. The suffix goes, since the same pins serve CPU and CUDA builds of torch.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -Ev '^(nvidia-|cuda-)' > constraints.txt
