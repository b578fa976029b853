# The real OpenFL and Bittensor judge our files. The target with -torch adds EDEN and torch tensors.
.PHONY: conformance-tensors conformance-tensors-torch

conformance-tensors: setup .tools/openfl-lite/.synced .tools/bittensor/.synced
	$(BIN)/pytest -q conformance/test_openfl.py conformance/test_bittensor.py

conformance-tensors-torch: .tools/openfl/.synced .tools/bittensor/.synced
	$(UV) pip install --quiet --python .tools/openfl pytest pytest-timeout pytest-xdist
	.tools/openfl/bin/pytest -q conformance/test_openfl.py conformance/test_bittensor.py

.tools/openfl-lite/.synced: conformance/tensors.mk $(UV)
	$(PYTHON) -m venv --clear --without-pip .tools/openfl-lite
	$(UV) pip install --quiet --python .tools/openfl-lite 'numpy<2.4' protobuf scikit-learn tqdm dynaconf
	$(UV) pip install --quiet --python .tools/openfl-lite --no-deps openfl==1.9
	touch $@

# One module of Bittensor is loaded from here, beside our own NumPy, pydantic and msgpack.
.tools/bittensor/.synced: conformance/tensors.mk $(UV)
	$(UV) pip install --quiet --python .tools --target .tools/bittensor --no-deps \
		bittensor==10.5.0 msgpack-numpy-opentensor==0.5.0
	touch $@
