# Every target sets up what it needs, from uv.lock, inside this folder.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

.PHONY: setup demo test soak lint bench lock

setup: .venv/.synced

demo: setup
	$(BIN)/python examples/simulate.py demo
	$(BIN)/nirflow run demo/job.yaml
	$(BIN)/nirflow inspect demo/archive/recording.h5.zarr
	$(BIN)/nirflow verify demo/archive --against demo/incoming

test: setup
	$(BIN)/pytest -n 2 $(ARGS)

soak: setup
	NIRFLOW_SOAK=1 $(BIN)/pytest -n 2 --timeout 1800 $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

lock: $(UV)
	$(UV) lock

.venv/.synced: pyproject.toml uv.lock $(UV)
	$(UV) sync --locked --compile-bytecode --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv==0.14.0
