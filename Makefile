PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
DEMO_VENV := .venv-demo

BIN := $(VENV)/bin
PINS := tests/requirements
READY := $(VENV)/.ready
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

# Trust the system's certificates, so that uv also works behind a proxy or a mirror.
export UV_SYSTEM_CERTS ?= 1

.PHONY: test quick emulate lint demo

test: lint
	$(BIN)/pytest -n $(WORKERS) --durations=10 $(PYTEST_ARGS)

quick: lint
	$(BIN)/pytest -n $(WORKERS) -m "not slow" -q $(PYTEST_ARGS)

emulate: $(READY)
	$(BIN)/pytest -n $(WORKERS) --dist load tests/emulator --every-tile $(PYTEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo:
	@$(PYTHON) -m examples.prepare $(DEMO_VENV)
	@$(DEMO_VENV)/bin/python -m examples.demo

# pip installs torch because it honours a local choice of build, such as a CPU wheel.
# PyPI's own Linux build does not import without its CUDA libraries, hence the second try.
$(READY): $(wildcard $(PINS)/*.txt) tests/rig/releases.py tests/rig/install.py tests/rig/small_model.py \
		setup.cfg setup.py rocm_boost.pth
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(PINS)/tools.txt uv
	$(BIN)/python -m pip install --quiet --no-deps --no-compile -r $(PINS)/torch.txt
	$(UV_INSTALL) --no-deps -r $(PINS)/hosts.txt
	$(UV_INSTALL) --constraint $(PINS)/hosts.txt -r $(PINS)/tools.txt --editable .
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/python -m pip install --quiet -r $(PINS)/torch.txt
	$(BIN)/python -m tests.rig.install
	touch $@
