# make vendor-test          set up, build, and test against the vendors' headers, from PyPI
# make rocm-test            set up, build, and test against HIP's headers and a real HIP runtime
# make hip-test             set up, build, and test the HIP back end on a stand-in runtime
# make rocm-imports         set up, build, and refresh the names that ROCm frameworks import

# The ROCm checks share the vendor tests' modules.
ROCM_PYTHON := PYTHONPATH=tests/vendor .tools/venv/bin/python

.PHONY: vendor-test rocm-test hip-test rocm-imports

vendor-test: ready
	@scripts/setup --pip
	.tools/venv/bin/python tests/vendor/check.py --libraries "$(BUILD)/lib"

rocm-test: ready
	@scripts/setup --pip
	@scripts/install-hip
	$(ROCM_PYTHON) tests/rocm/bindings.py
	$(ROCM_PYTHON) tests/rocm/imports.py "$(BUILD)/lib/librccl.so.1"
	$(ROCM_PYTHON) tests/rocm/real_hip.py .tools/hip "$(BUILD)/lib/librccl.so.1" env $(CARGO_TEST)

hip-test: ready
	$(MAKE) -C tests/hip-stand-in BUILD="$(abspath $(BUILD))" checks conformance
	@# Its ranks are threads on one GPU, so every stream needs a hardware queue of its own.
	OXCCL_BACKEND=hip OXCCL_TEST_HIP_QUEUES=128 LD_LIBRARY_PATH="$(abspath $(BUILD))/hip-stand-in" \
	    timeout 900 $(CARGO) test --release $(CARGO_FLAGS) --test api --test allocations \
	    -- --test-threads 1
	@# The failures that need streams, graphs or a runtime that hangs.
	OXCCL_GPU_TARGETS=none OXCCL_BACKEND=hip LD_LIBRARY_PATH="$(abspath $(BUILD))/hip-stand-in" \
	    OXCCL_TEST_LIBRARY="$(abspath $(BUILD))/lib/librccl.so.1" \
	    $(CARGO) test $(CARGO_FLAGS) --test health -- --ignored --skip by_hand

rocm-imports: ready
	@scripts/setup --pip
	$(ROCM_PYTHON) tests/rocm/imports.py --refresh "$(BUILD)/lib/librccl.so.1"
