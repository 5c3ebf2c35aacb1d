PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find otro/native -type f)
CXX_FILES = $(shell find otro audit images tests benchmarks -name '*.cpp' -o -name '*.[ch]')
COMPILE := $(BIN)/uv pip compile --quiet --generate-hashes --no-header --no-annotate \
	--python-version 3.11 --python-platform x86_64-manylinux_2_36

export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
export VLLM_NO_USAGE_STATS := 1
export DO_NOT_TRACK := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: setup run lint format test test-full test-data bench lock lock-clients clean

setup: .venv/dev.stamp .venv/otro.stamp

run: .venv/run.stamp .venv/otro.stamp
	$(BIN)/otro demo --port $(PORT)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/mypy --cache-dir .mypy_cache/recipe images/recipe/firmware/configure.py

format: setup
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CXX_FILES)

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

test-full: lint
	$(BIN)/pytest -n 2 --dist loadfile -m '' --timeout 3600

test-data: setup
	$(BIN)/python -m tools.testdata

bench: setup
	$(BIN)/python -m benchmarks

# The smaller locks repeat the versions of dev.txt, so that one .venv can hold them all.
lock: .venv/build.stamp
	$(COMPILE) pyproject.toml --all-extras --group build --group dev -o locks/dev.txt
	$(COMPILE) pyproject.toml --extra embedded -c locks/dev.txt -o locks/run.txt
	$(COMPILE) --group build -c locks/dev.txt -o locks/build.txt
	$(COMPILE) pyproject.toml --extra deploy -c locks/dev.txt -o locks/deploy.txt
	$(COMPILE) --group host -c locks/dev.txt -o $(HOST_LOCK)
	echo tokenizers==1.0.0 | $(COMPILE) - -o locks/tokenizers-1.txt
	printf 'lm-eval[api]\naccelerate\nsentence-transformers\n' \
		| $(COMPILE) - -c locks/dev.txt -o locks/references.txt
	$(MAKE) lock-clients lock-image

# The stock clients of tests/clients, which get environments of their own.
lock-clients: .venv/build.stamp
	$(COMPILE) attestation/pyproject.toml --group clients -o locks/clients.txt
	cd tests/clients/node && npm install --package-lock-only --omit-lockfile-registry-resolved \
		--ignore-scripts --no-audit --no-fund

clean:
	rm -rf .venv build dist

-include images/targets.mk
-include provisioning/targets.mk
-include tests/gpu/targets.mk

.venv/build.stamp: locks/build.txt
	@echo "==> Creating .venv with the build tools"
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --require-hashes -r $<
	@touch $@

.venv/run.stamp .venv/dev.stamp .venv/deploy.stamp: .venv/%.stamp: locks/%.txt .venv/build.stamp
	@echo "==> Installing $< (several GB the first time)"
	$(BIN)/uv pip install --require-hashes -r $<
	@touch $@

.venv/otro.stamp: pyproject.toml $(NATIVE) .venv/build.stamp
	@echo "==> Compiling the native tokenizer"
	$(BIN)/uv pip install --quiet --no-deps --no-build-isolation --reinstall-package otro \
		--config-setting build-dir=build/editable --editable .
	@touch $@
