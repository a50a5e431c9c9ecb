PYTHON ?= python3
BIN := .venv/bin
RUST := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)
PROMPT ?= Explain in a few sentences why the sky is blue.
FUZZ_SECONDS ?= 600

.PHONY: demo test test-full test-servers test-engines test-llama test-vllm fuzz lint wheel gpu-bundle

demo: .venv/built
	$(BIN)/sdcp generate "$(PROMPT)" --max-tokens 128

test: .venv/built .venv/dev
	cargo test --locked --workspace --exclude sdcp-bindings
	$(BIN)/pytest

test-full: test test-servers test-engines

# The tests that need servers, a browser, valgrind, QEMU, root or a wheel.
test-servers: .venv/built .venv/dev
	.ci/browser
	.ci/clients
	.ci/servers
	.ci/converter
	.ci/namespaces
	.ci/kubernetes
	.ci/valgrind
	.ci/arm
	.ci/triton
	$(BIN)/pytest -m 'full and not llama and not vllm'

# The tests on llama.cpp and on vLLM. Most of their time is in one thread, so they run side by side.
test-engines: .venv/built .venv/dev
	.ci/servers
	.ci/converter
	.ci/namespaces
	.ci/kubernetes
	$(MAKE) --jobs 2 --output-sync test-llama test-vllm

test-llama test-vllm: test-%:
	.ci/$*
	$(BIN)/pytest -m $* -p no:cacheprovider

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

# dist/gpu: the CUDA tests and benchmarks, for a GPU machine with no network.
gpu-bundle: .venv/dev
	.ci/gpu-bundle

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
