PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint tools

demo: .venv/installed
	@sh examples/demo.sh "$(BIN)/python"

test: lint
	"$(BIN)/pytest" -q -n 3 --dist loadgroup

lint: .venv/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# The real agents and S3 servers, into .tools/. Needs micromamba.
tools: .venv/installed
	"$(BIN)/python" -m tests.support.tools

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	"$(BIN)/python" -m pip install -q -e ".[dev]"
	touch $@
