PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
XLA_VENV ?= .venv-xla
WHEELS ?= .gpu-wheels
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
# DeepSpeed is installed only on Linux; elsewhere the same run goes on DDP.
LAUNCHER = $(if $(filter Linux,$(shell uname -s)),deepspeed,python)

.PHONY: demo test test-all test-xla lint install gpu-wheels gpu-check docs/models.md

demo: install
	$(BIN)/$(LAUNCHER) launch/train.py --ds_config ds_configs/zero3.json

test: install
	$(BIN)/pytest -n 2 --dist loadfile

test-all: install test-xla
	$(BIN)/pytest -n 2 --dist loadfile -m ''

# torch_xla loads only with the torch that it was built for, so it has an environment of its own.
test-xla: $(XLA_VENV)/installed
	$(XLA_VENV)/bin/pytest tests/test_xla.py

$(XLA_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install --quiet torch==2.9.0 torch_xla==2.9.0 hypothesis pytest pytest-timeout --editable .
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run this where there is a network. GPU_PYTHON is the version of Python on the GPU node.
gpu-wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) 'deepspeed>=0.20.3,<0.21'
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary :all: \
	  --python-version $(GPU_PYTHON) --platform manylinux2014_$(GPU_ARCH) \
	  --platform manylinux_2_28_$(GPU_ARCH) --requirement benchmarks/gpu_check/wheels.txt
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary :all: --no-deps \
	  --platform manylinux_2_24_$(GPU_ARCH) bitsandbytes

# It installs nothing into the node's own Python.
gpu-check: $(WHEELS)/site
	PYTHONPATH=$(WHEELS)/site PATH="$(abspath $(WHEELS))/site/bin:$$PATH" HF_HUB_OFFLINE=1 \
	  $(PYTHON) -m benchmarks.gpu_check

$(WHEELS)/site:
	@test -d $(WHEELS) || { echo 'Run `make gpu-wheels` on a machine with a network, and copy $(WHEELS) here.'; exit 2; }
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $@ $(WHEELS)/*.whl

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

docs/models.md: install
	$(BIN)/python -m tests.models.families.page

docs/run-files.md: $(wildcard dstrain/config/dialects/*.py) docs/make_run_files.py | install
	$(BIN)/python docs/make_run_files.py > $@

docs/speed.svg: docs/performance.md docs/make_chart.py | install
	$(BIN)/python docs/make_chart.py > $@

docs/options.md: dstrain/config/options.py docs/make_options.py | install
	$(BIN)/python docs/make_options.py > $@
