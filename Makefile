PYTHON ?= python3
BIN := .venv/bin
RUST := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
PROMPT ?= Explain in a few sentences why the sky is blue.
FUZZ_SECONDS ?= 600

.PHONY: demo test test-full test-servers fuzz lint wheel

demo: .venv/built
	$(BIN)/sdcp generate "$(PROMPT)" --max-tokens 128

test: .venv/built .venv/dev
	cargo test --locked --workspace --exclude sdcp-bindings
	$(BIN)/pytest

test-full: test test-servers

# The tests that need servers, a browser, valgrind, QEMU, root or a wheel.
test-servers: .venv/built .venv/dev
	.ci/browser
	.ci/servers
	.ci/converter
	.ci/namespaces
	.ci/kubernetes
	.ci/valgrind
	.ci/arm
	$(BIN)/pytest -m full

# FUZZ_SECONDS on each of FUZZ_TARGETS, by default all.
fuzz: .venv/built .venv/dev
	$(BIN)/python -m tests.fuzz.campaign --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

lint: .venv/built .venv/dev
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --all-targets -- -D warnings

wheel: .venv/dev
	$(BIN)/maturin build --release --locked --out dist

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

# Where Python may not write bytecode, every process of the tests would compile torch anew.
INSTALL := $(BIN)/uv pip install --system-certs --compile-bytecode --python $(BIN)/python \
	--constraint constraints.txt

.venv/built: pyproject.toml constraints.txt $(RUST) | $(BIN)/uv
	$(INSTALL) --reinstall-package sdcp --editable .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --extra dev
	touch $@
