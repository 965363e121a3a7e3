# Needs only Python 3.11+ and make. Everything else goes into .venv and a cache folder.
# ARGS goes to the program: make test ARGS='-k copy', make demo ARGS=--keep
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILED := build/compiled
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: demo test compat lint bench soak servers

demo: $(VENV)/.runtime
	@$(BIN)/pgdeadline demo $(ARGS)

test: servers
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --ignore=tests/compat $(ARGS)

# Also needs Node, npm and a JDK, which it installs with apt if it is root.
# One process, because the tests of a driver share one run of its program.
compat: servers
	@$(BIN)/python -m tests.compat.runtimes
	$(BIN)/pytest tests/compat $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(COMPILED)
	PYTHONPATH=$(CURDIR)/$(COMPILED) $(BIN)/python -m tests.bench $(ARGS)

soak: $(COMPILED)
	PYTHONPATH=$(CURDIR)/$(COMPILED) $(BIN)/python -m tests.soak $(ARGS)

# What `pip install .` gives. The install in the virtual environment is editable, so plain Python.
$(COMPILED): $(VENV)/.dev setup.py $(shell find proxy -name '*.py')
	rm -rf $@ build/lib*
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ .

# Ahead of pytest, so that a slow download counts against no test's time limit.
servers: $(VENV)/.dev
	@$(BIN)/python -m tests.support.install

$(BIN)/pip:
	$(PYTHON) scripts/make_venv.py $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.runtime
