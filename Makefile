PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install -q --disable-pip-version-check --no-deps

.PHONY: run test lint bench setup install flags lock
.PHONY: test-parity test-vulkan test-gpu test-page test-cluster test-agents test-real soak fuzz
.PHONY: soak-router test-image test-install

run: setup
	$(BIN)/slotwise $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

# BACKEND=cuda, vulkan, cpu or several, between commas, overrides what is detected.
# PREBUILT=yes or no answers the offer of a wheel that saves a GPU's compile.
setup: .venv/.ready
	@$(BIN)/python scripts/backend.py backends > /dev/null

.venv/.ready: pyproject.toml requirements.lock scripts/backend.py scripts/patches.py \
		$(wildcard scripts/libraries/*.*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "slotwise needs Python 3.11 or later. Name one: make PYTHON=python3.12"; exit 1; }
	@echo "Installing the Python packages into .venv."
	@$(PYTHON) -m venv .venv
	@$(INSTALL) -r requirements.lock
	@$(INSTALL) --no-build-isolation -e .
	@$(BIN)/python scripts/prebuilt.py || { \
		wheel=$$($(BIN)/python scripts/backend.py wheel) && $(INSTALL) --force-reinstall "$$wheel"; }
	@touch $@

install:
	PYTHON=$(PYTHON) scripts/install.sh $(or $(PREFIX),$(error name a folder: make install PREFIX=DIR))

flags: setup
	$(BIN)/python -m slotwise.cli.reference > docs/flags.md

# Needs uv. The backend is left out: scripts/backend.py pins its source by checksum.
lock:
	uv pip compile -q --universal --python-version 3.11 pyproject.toml --group dev --group backend \
		--no-emit-package llama-cpp-python --no-annotate --custom-compile-command "make lock" \
		-o requirements.lock

# The checks below are slow or need more than a compiler, so `make test` leaves them out.

# Builds llama-server.
test-parity: setup
	$(BIN)/pytest -s tests/parity/check_*.py $(ARGS)

# Compiles the Vulkan backend and runs it on Mesa's software driver, so it needs no GPU.
# Where the system's is too old, LAVAPIPE names a prefix of its own with conda-forge's mesa-lavapipe.
test-vulkan: setup
	$(BIN)/pytest tests/gpu/check_vulkan.py $(ARGS)

test-gpu: setup
	$(BIN)/pytest -s tests/gpu/check_hardware.py -x
	$(BIN)/pytest tests/e2e
	$(BIN)/python -m benchmarks $(ARGS)

# Needs Chromium or Chrome on the PATH, or CHROMIUM=/path/to/it. CI=true makes its lack a failure.
test-page: setup
	CI=true $(BIN)/pytest tests/page/test_*.py tests/page/check_*.py $(ARGS)

# Builds the CPU image, or TARGET=vulkan, with buildah, as root. BASE replaces debootstrap's base.
# Needs `docker compose`, or COMPOSE=/path/to/docker-compose.
test-image: setup
	$(BIN)/pytest -s tests/image/check_compose.py tests/image/check_$(or $(TARGET),cpu).py $(ARGS)

# Installs the last commit from a wheel and from a git URL, each into a new environment.
test-install: setup
	$(BIN)/pytest tests/scripts/check_install.py $(ARGS)

test-cluster: setup .venv/routers/.ready
	$(BIN)/pytest -s tests/cluster/check_*.py $(ARGS)

.venv/routers/.ready: configs/routers/requirements.txt | .venv/.ready
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/pip install -q --disable-pip-version-check -r $<
	@touch $@

soak: setup
	$(BIN)/python -m tests.soak $(ARGS)

soak-router: setup
	$(BIN)/python -m tests.soak_router $(ARGS)

# SEED=N repeats a run. SCALE is how many times more cases it tries than `make test`.
fuzz: setup
	@seed=$(or $(SEED),$$(date +%s)); echo "SEED=$$seed"; \
		FUZZ_SEED=$$seed FUZZ_SCALE=$(or $(SCALE),30) $(BIN)/pytest --timeout 0 \
		tests/*/test_fuzz.py tests/e2e/test_any_body.py $(ARGS)

# Installs real coding agents and benchmarks (2 GB), and leaves them no network but loopback.
test-agents: setup
	$(BIN)/python -m tests.agents.install
	$(BIN)/python scripts/backend.py source > /dev/null
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(BIN)/pytest -s tests/agents/check_*.py $(ARGS)

# Converts SmolLM3-3B (6 GB, and torch) and builds llama-server. THREADS=N is each server's -t.
test-real: setup
	$(BIN)/python -m tests.real.install
	$(BIN)/pytest -s tests/real/check_*.py $(ARGS)
