PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench setup lock

run: setup
	$(BIN)/slotwise $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

setup: .venv/.ready

.venv/.ready: pyproject.toml requirements.lock scripts/backend.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-deps -r requirements.lock
	wheel=$$($(BIN)/python scripts/backend.py wheel) && \
		$(BIN)/pip install -q --no-deps --force-reinstall "$$wheel"
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	touch $@

# Needs uv. The backend is left out: scripts/backend.py pins its source by checksum.
lock:
	uv pip compile -q --universal --python-version 3.11 pyproject.toml --group dev --group backend \
		--no-emit-package llama-cpp-python --no-annotate --custom-compile-command "make lock" \
		-o requirements.lock
