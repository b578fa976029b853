# Every target sets up what it needs, from uv.lock, inside this folder.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
SYNC = $(UV) sync --quiet --locked --compile-bytecode --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')"

.PHONY: setup demo test soak conformance conformance-deepmd conformance-tensorflow lint bench lock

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

# The reference packages judge our files, each in an environment of its own.
conformance: conformance-deepmd conformance-tensors

conformance-deepmd: .tools/deepmd/.synced
	.tools/deepmd/bin/pytest -q -n 2 conformance/test_deepmd.py $(ARGS)

conformance-tensorflow: .tools/deepmd-tf/.synced
	NIRFLOW_TENSORFLOW=1 .tools/deepmd-tf/bin/pytest -q --timeout 1800 conformance/test_deepmd.py -k savedmodel $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .tools/openfl/.synced .tools/deepmd/.synced .tools/bittensor/.synced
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

# Only what is imported gets compiled, once, by the last command.
.tools/deepmd/.synced: pyproject.toml uv.lock $(UV)
	UV_PROJECT_ENVIRONMENT=.tools/deepmd $(subst --compile-bytecode,,$(SYNC)) --no-dev --inexact --extra deepmd
	$(UV) pip install --quiet --python .tools/deepmd pytest pytest-timeout pytest-xdist
	PYTHONDONTWRITEBYTECODE= .tools/deepmd/bin/python -c 'import pytest, deepmd.jax.utils.serialization, deepmd.jax.infer.deep_eval'
	touch $@

# TensorFlow needs an older h5py than the lock has.
.tools/deepmd-tf/.synced: pyproject.toml $(UV)
	$(PYTHON) -m venv --clear --without-pip .tools/deepmd-tf
	$(UV) pip install --quiet --python .tools/deepmd-tf -e '.[deepmd]' 'deepmd-kit[cpu]==3.2.0' pytest pytest-timeout pytest-xdist
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv==0.14.0

-include conformance/tensors.mk
