PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# DeepSpeed is installed only on Linux; elsewhere the same run goes on DDP.
LAUNCHER = $(if $(filter Linux,$(shell uname -s)),deepspeed,python)

.PHONY: demo test test-all lint install docs/models.md

demo: install
	$(BIN)/$(LAUNCHER) launch/train.py --ds_config ds_configs/zero3.json

test: install
	$(BIN)/pytest -n 2 --dist loadfile

test-all: install
	$(BIN)/pytest -n 2 --dist loadfile -m ''

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

docs/models.md: install
	$(BIN)/python -m tests.models.families.page

docs/options.md: dstrain/config/options.py docs/make_options.py | install
	$(BIN)/python docs/make_options.py > $@
