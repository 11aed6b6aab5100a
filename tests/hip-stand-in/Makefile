# `make hip-test` at the top builds the library and then runs this.

BUILD ?= ../../build
OUT ?= $(BUILD)/hip-stand-in
ROOT ?= ../..
# One rank count: more would multiply the time.
RANKS ?= 3
OXCCL_CLANG ?= clang-22

COMPILE := $(OXCCL_CLANG) --driver-mode=g++ -std=c++20 -pthread -Wall -Wextra -MMD -MP \
    $(if $(filter 1,$(OXCCL_WERROR)),-Werror)
IN_RUNTIME := -fPIC -fvisibility=hidden -I$(ROOT)/kernels-hip -DOX_HOLDS_ON_FAILURE=true \
    -DOX_FNUZ_FP8

LIBRARY := $(BUILD)/lib/librccl.so.1
RUNTIME := $(OUT)/libamdhip64.so.7
objects_of = $(patsubst %.cpp,$(OUT)/%.o,$(wildcard $(1)/*.cpp))
RUNTIME_OBJECTS := $(call objects_of,runtime) $(OUT)/runtime/kernels_cpu.o
CHECK_OBJECTS := $(call objects_of,checks)

RUN := LD_LIBRARY_PATH="$(abspath $(OUT)):$(abspath $(BUILD)/lib)" OXCCL_BACKEND=hip \
    NCCL_SOCKET_IFNAME=lo
CONFORMANCE := $(RUN) "$(BUILD)/bin/oxccl-conformance" --library "$(LIBRARY)"

.PHONY: all checks conformance

all: $(RUNTIME) $(OUT)/run-checks $(OUT)/empty_kernel.co $(OUT)/machines

checks: all
	$(RUN) OXCCL_TEST_CODE_OBJECT="$(OUT)/empty_kernel.co" OXCCL_TEST_MACHINES="$(OUT)/machines" \
	    OXCCL_TEST_COMMAND="$(BUILD)/bin/oxccl" "$(OUT)/run-checks" $(ONLY)

# The huge counts test the kernels, as on the host back end, and would take minutes. The later runs
# are on virtual memory.
conformance: $(RUNTIME)
	$(CONFORMANCE) --ranks $(RANKS) --timeout 120 --skip huge:: $(ONLY)
	NCCL_CUMEM_ENABLE=1 OXCCL_TEST_HIP_VERSION=71500000 \
	    $(CONFORMANCE) --ranks $(RANKS) --timeout 120 $(or $(ONLY),windows::)
	NCCL_CUMEM_ENABLE=1 OXCCL_TEST_HIP_VERSION=71500000 $(CONFORMANCE) --ranks $(RANKS) device_api::

$(RUNTIME): $(RUNTIME_OBJECTS)
	$(COMPILE) -shared -Wl,-soname,$(@F),-z,defs,-z,nodelete -o $@ $^

$(OUT)/run-checks: $(CHECK_OBJECTS) $(RUNTIME) $(LIBRARY)
	$(COMPILE) -o $@ $^

# For `make gpudirect-test`, since they need the verbs stand-in too.
$(OUT)/relay-checks: $(OUT)/relay.o $(OUT)/checks/app.o $(OUT)/checks/check.o $(RUNTIME) $(LIBRARY)
	$(COMPILE) -o $@ $^

$(OUT)/relay.o: ../rdma/relay.cpp
	@mkdir -p $(@D)
	$(COMPILE) -I$(ROOT)/include -c -o $@ $<

$(OUT)/runtime/%.o: runtime/%.cpp
	@mkdir -p $(@D)
	$(COMPILE) $(IN_RUNTIME) -c -o $@ $<

# With the flags that build.rs gives it.
$(OUT)/runtime/kernels_cpu.o: $(ROOT)/kernels-hip/kernels_cpu.cpp
	@mkdir -p $(@D)
	$(COMPILE) $(IN_RUNTIME) -O2 -ffp-contract=off -fno-strict-aliasing -c -o $@ $<

$(OUT)/checks/%.o: checks/%.cpp
	@mkdir -p $(@D)
	$(COMPILE) -O1 -I$(ROOT)/include -I$(ROOT)/kernels-hip -c -o $@ $<

$(OUT)/machines: write_machines.rs $(ROOT)/src/topo/fixtures/machines.rs
	@mkdir -p $(@D)
	rustc --edition 2024 -o $(OUT)/write-machines $<
	rm -rf $@
	$(OUT)/write-machines $(abspath $@) mi300x mi250x four-radeons

$(OUT)/%.co: checks/%.hip
	$(OXCCL_CLANG) -x hip --offload-arch=gfx90a --offload-device-only --no-gpu-bundle-output \
	    -nogpulib -nogpuinc -o $@ $<

-include $(RUNTIME_OBJECTS:.o=.d) $(CHECK_OBJECTS:.o=.d) $(OUT)/relay.d
