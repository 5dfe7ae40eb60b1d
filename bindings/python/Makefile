# Lints the package, builds its wheel in the dev profile and tests it: `make test-python` at the root.

CARGO ?= cargo
CLIENTS ?= $(abspath ../../.clients)
export CARGO_TARGET_DIR ?= $(abspath ../../target)

BIN := $(CLIENTS)/python-tools/bin
WORK := $(CARGO_TARGET_DIR)/python

export PYO3_PYTHON := $(BIN)/python
# Many tests start an interpreter, which would otherwise compile pytest and NumPy again.
export PYTHONPYCACHEPREFIX := $(WORK)/bytecode
unexport PYTHONDONTWRITEBYTECODE
# pyo3 changes the features of shared dependencies, so they are built again. Make that quick.
export CARGO_PROFILE_DEV_OPT_LEVEL := 0
export CARGO_PROFILE_DEV_DEBUG := 0

.PHONY: test lint wheel

# The wheel is installed apart from the tools, so that several checkouts can share them.
test: wheel
	$(CARGO) build --locked -p simdrv-cuda -p simdrv-hip
	"$(BIN)/pip" install --quiet --disable-pip-version-check --no-index \
	    --target "$(WORK)/site" "$(WORK)"/wheel/*.whl
	PYTHONPATH="$(WORK)/site" SIMULATED_DRIVERS="$(CARGO_TARGET_DIR)/debug" \
	    "$(BIN)/pytest" -q -o cache_dir="$(WORK)/pytest" $(ARGS)

wheel:
	rm -rf "$(WORK)/wheel" "$(WORK)/site"
	"$(BIN)/maturin" build --locked --profile dev --interpreter "$(BIN)/python" --out "$(WORK)/wheel"

lint:
	cd ../.. && "$(BIN)/ruff" check --no-cache && "$(BIN)/ruff" format --no-cache --check
	"$(BIN)/mypy" --cache-dir "$(WORK)/mypy"
	$(CARGO) clippy --locked --features extension -- -D warnings
