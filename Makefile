PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint tools bench soak conformance

demo: .venv/installed
	@sh examples/demo.sh "$(BIN)/python"

test: lint
	"$(BIN)/pytest" -q -n 3 --dist loadgroup

lint: .venv/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# All cells take about an hour; for one, `make bench CELLS=link/files`.
bench: .venv/installed-dev
	"$(BIN)/python" -m benchmarks $(CELLS)

soak: .venv/installed-dev
	"$(BIN)/python" -m benchmarks.soak $(SEED)

# The newest release of each real agent judges the rules. Needs Linux and micromamba, and takes
# about an hour; for one agent, `make conformance AGENTS=codex`.
conformance: .venv/installed-dev
	"$(BIN)/python" -m tests.conformance run $(AGENTS)

# The real agents and S3 servers, into .tools/. Needs micromamba.
tools: .venv/installed-dev
	"$(BIN)/python" -m tests.support.tools

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	"$(BIN)/python" -m pip install -q -e ".[dev]"
	touch $@
