# Every target sets up what it needs, from uv.lock, inside this folder.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
SYNC = $(UV) sync --quiet --locked --compile-bytecode --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')"

.PHONY: setup demo test soak lint bench lock

setup: .venv/.synced

demo: .venv/.runs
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

bench: setup .tools/openfl/.synced
	$(BIN)/python -m benchmarks $(ARGS)

lock: $(UV)
	$(UV) lock

.venv/.runs: pyproject.toml uv.lock $(UV)
	$(SYNC) --no-dev --inexact
	touch $@

.venv/.synced: pyproject.toml uv.lock $(UV)
	$(SYNC)
	touch $@

# OpenFL is the peer for the encodings. It needs an older NumPy and PyTorch, so it gets its own environment.
.tools/openfl/.synced: pyproject.toml $(UV)
	$(PYTHON) -m venv .tools/openfl
	.tools/openfl/bin/pip install --quiet torch==2.13.0
	$(UV) pip install --quiet --python .tools/openfl -e . 'numpy<2.4' protobuf scikit-learn tqdm dynaconf
	$(UV) pip install --quiet --python .tools/openfl --no-deps openfl==1.9
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv==0.14.0
