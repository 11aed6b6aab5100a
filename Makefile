# make                      the libraries and commands, in $(BUILD)/lib and $(BUILD)/bin
# make lib                  the libraries alone
# make demo                 set up, build, and run a checked all-reduce sweep
# make test                 set up, build, and run every test that needs no GPU
# make lint                 set up, and run the formatters' checks and the linters
# make vendor-test          set up, build, and test against the vendors' headers, from PyPI
# make rocm-test            set up, build, and test against HIP's headers and a real HIP runtime
# make hip-test             set up, build, and test the HIP back end on a stand-in runtime
# make rocm-imports         set up, build, and refresh the names that ROCm frameworks import
# make gpu-test             set up, build, and run tests/gpu/run $(GPU_TEST_FLAGS)
# Each file in mk/ lists more.

BUILD ?= build
PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
export CARGO CARGO_TARGET_DIR CC

# Every build selects the same packages: another feature set would compile the kernels again.
CARGO_FLAGS ?= --workspace
export CARGO_FLAGS

# scripts/setup puts ptxas here when the system has none.
ifneq ($(wildcard .tools/bin/ptxas),)
export OXCCL_PTXAS ?= $(CURDIR)/.tools/bin/ptxas
endif

RELEASE := $(CARGO_TARGET_DIR)/release
SONAMES := librccl.so.1 libnccl.so.2
COMMANDS := oxccl oxccl-conformance
STAGE := $(abspath $(BUILD))/stage

# Debug builds only ever run on the host back end, so they skip the GPU compilers.
CARGO_TEST := OXCCL_GPU_TARGETS=none OXCCL_BACKEND=host $(CARGO) test $(CARGO_FLAGS)
# The ROCm checks share the vendor tests' modules.
ROCM_PYTHON := PYTHONPATH=tests/vendor .tools/venv/bin/python

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all lib setup ready demo test lint vendor-test rocm-test hip-test rocm-imports gpu-test clean

all: lib plugins
	$(CARGO) build --release $(CARGO_FLAGS) --bins
	@$(foreach name,$(COMMANDS),scripts/put 755 "$(RELEASE)/$(name)" "$(BUILD)/bin/$(name)" &&) true
	scripts/loader-modules "$(BUILD)/lib/oxccl"

lib:
	$(CARGO) build --release $(CARGO_FLAGS) --lib
	scripts/link "$(RELEASE)/liboxccl.a" "$(BUILD)/lib" $(SONAMES)

setup:
	@scripts/setup

# A second make, so that it sees the tools that were just installed.
ready: setup
	@$(MAKE) all

demo: ready
	"$(BUILD)/bin/oxccl" bench --library "$(BUILD)/lib/librccl.so.1" --ranks 4 -b 8 -e 16M -f 8

test:
	@scripts/setup --test
	rm -rf "$(STAGE)"
	@$(MAKE) install DESTDIR="$(STAGE)" PREFIX=/opt/oxccl
	$(CARGO_TEST)
	OXCCL_INSTALLED="$(STAGE)/opt/oxccl" $(CARGO_TEST) --test abi -- --ignored
	python3 tests/rocm/disassembly.py "$(BUILD)/lib/librccl.so.1"
	OXCCL_BACKEND=host "$(BUILD)/bin/oxccl-conformance" --library "$(BUILD)/lib/librccl.so.1"

lint:
	@scripts/setup --lint
	scripts/lint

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
	    $(CARGO) test $(CARGO_FLAGS) --test health -- --ignored

rocm-imports: ready
	@scripts/setup --pip
	$(ROCM_PYTHON) tests/rocm/imports.py --refresh "$(BUILD)/lib/librccl.so.1"

gpu-test: ready
	tests/gpu/run --build "$(BUILD)" $(GPU_TEST_FLAGS)

include $(wildcard mk/*.mk)

clean:
	rm -rf "$(BUILD)/lib" "$(BUILD)/bin" "$(STAGE)"
	$(CARGO) clean
