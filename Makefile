# make demo                 build, and run a checked 4-rank all-reduce sweep
# make test                 build, and run the tests that need no GPU and no virtual machine
# make test-all             run everything that CI runs, in about 45 minutes on 2 cores
# make gpu-test             build, and run the GPU suite; GPU_TEST_FLAGS=--help lists its options
# make lint                 run the formatters' checks, the linters and the link checker
# make install PREFIX=DIR   build, and install the libraries, the headers and bin/oxccl
#
# make dev                  after an edit: build one GPU target, and run the quick tests
#
# Each installs what it lacks. `make` alone builds. The parts of test-all, and the rarer targets,
# are listed at the head of each file in mk/.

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

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all lib setup ready help demo dev test test-all lint gpu-test clean

all: lib plugins
	$(CARGO) build --release $(CARGO_FLAGS) --bins
	@$(foreach name,$(COMMANDS),scripts/put 755 "$(RELEASE)/$(name)" "$(BUILD)/bin/$(name)" &&) true
	scripts/loader-modules "$(BUILD)/lib/oxccl"

lib:
	$(CARGO) build --release $(CARGO_FLAGS) --lib
	scripts/link "$(RELEASE)/liboxccl.a" "$(BUILD)/lib" $(SONAMES)

help:
	@sed -n '/^#/!q; s/^# \?//p' Makefile

setup:
	@scripts/setup

# A second make, so that it sees the tools that were just installed.
ready: setup
	@$(MAKE) all

demo: ready
	"$(BUILD)/bin/oxccl" bench --library "$(BUILD)/lib/librccl.so.1" --ranks 4 -b 8 -e 16M -f 8

# A folder of its own, so that it and the other builds do not undo each other.
TARGET ?= gfx942
dev: setup
	OXCCL_GPU_TARGETS=$(TARGET) $(CARGO) build $(CARGO_FLAGS) --lib --bin oxccl-conformance \
	    --target-dir "$(CARGO_TARGET_DIR)/dev"
	scripts/link "$(CARGO_TARGET_DIR)/dev/debug/liboxccl.a" "$(BUILD)/dev" $(SONAMES)
	"$(CARGO_TARGET_DIR)/dev/debug/oxccl-conformance" --library "$(BUILD)/dev/librccl.so.1" \
	    --ranks 2,3 $(or $(ONLY),--quick)

test:
	@scripts/setup --test
	rm -rf "$(STAGE)"
	@$(MAKE) install DESTDIR="$(STAGE)" PREFIX=/opt/oxccl
	$(CARGO_TEST)
	OXCCL_INSTALLED="$(STAGE)/opt/oxccl" $(CARGO_TEST) --test abi -- --ignored
	python3 tests/rocm/disassembly.py "$(BUILD)/lib/librccl.so.1"
	OXCCL_BACKEND=host "$(BUILD)/bin/oxccl-conformance" --library "$(BUILD)/lib/librccl.so.1"

test-all:
	.ci/run

lint:
	@scripts/setup --lint
	scripts/lint

gpu-test: ready
	tests/gpu/run --build "$(BUILD)" $(GPU_TEST_FLAGS)

include $(wildcard mk/*.mk)

clean:
	rm -rf "$(BUILD)/lib" "$(BUILD)/bin" "$(BUILD)/dev" "$(STAGE)"
	$(CARGO) clean
