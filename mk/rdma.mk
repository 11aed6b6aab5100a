# make verbs-test       set up, and test the RDMA transport on a stand-in libibverbs
# make rdma-test        set up, build, and test it on Soft-RoCE, in a virtual machine
# make gpudirect-test   set up, build, and test GPUDirect on stand-in HIP, HSA and verbs libraries

RDMA_OUT := $(abspath $(BUILD))/rdma-stand-in
RDMA_COMPILE := $(or $(OXCCL_CLANG),clang-22) --driver-mode=g++ -std=c++20 -pthread -Wall -Wextra \
    $(if $(filter 1,$(OXCCL_WERROR)),-Werror) -fPIC -shared -Wl,-z,defs,-z,nodelete
RDMA_HEADERS := $(wildcard tests/rdma/stand-in/*.h)
RDMA_HSA := tests/rdma/stand-in/hsa.cpp
RDMA_VERBS := $(filter-out $(RDMA_HSA),$(wildcard tests/rdma/stand-in/*.cpp))

.PHONY: verbs-test rdma-test gpudirect-test rdma-stand-ins

$(RDMA_OUT)/libibverbs.so.1: $(RDMA_VERBS)
$(RDMA_OUT)/libhsa-runtime64.so.1: $(RDMA_HSA)
$(RDMA_OUT)/libibverbs.so.1 $(RDMA_OUT)/libhsa-runtime64.so.1: $(RDMA_HEADERS)
	@mkdir -p $(@D)
	$(RDMA_COMPILE) -Wl,-soname,$(@F) -o $@ $(filter %.cpp,$^)

rdma-stand-ins:
	@scripts/setup --packages libibverbs-dev
	@$(MAKE) $(RDMA_OUT)/libibverbs.so.1 $(RDMA_OUT)/libhsa-runtime64.so.1

verbs-test: rdma-stand-ins
	OXCCL_TEST_RDMA=stand-in LD_LIBRARY_PATH="$(RDMA_OUT)" $(CARGO_TEST) --test verbs
	LD_LIBRARY_PATH="$(RDMA_OUT)" $(CARGO_TEST) --test doctor -- --ignored verbs::

rdma-test: ready
	@scripts/setup --packages iproute2 kmod cpio xz-utils ibverbs-providers libibverbs-dev \
	    libclang1-19 libclang-common-19-dev cmake pkg-config python3 libnl-route-3-dev
	tests/rdma/soft-roce "$(BUILD)"

gpudirect-test: ready rdma-stand-ins
	$(MAKE) -C tests/hip-stand-in BUILD="$(abspath $(BUILD))" \
	    $(addprefix "$(abspath $(BUILD))/hip-stand-in"/,relay-checks machines)
	tests/rdma/gpudirect "$(BUILD)"
	tests/rdma/topology-file "$(BUILD)"
