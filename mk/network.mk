# make network-test         set up, build, and run the conformance suite across hosts, over TCP
# make network-bench        set up, build, and measure init time and memory at 16, 64 and 256 ranks
# make slow-nic-bench       set up, build, and time every collective over a NIC in slow motion;
#                           SLOW_NIC_FLAGS=--help lists its options
# make proxy-bench          set up, build, and measure the proxy's rate and what idle links cost it

.PHONY: network-test network-bench slow-nic-bench proxy-bench

STAND_IN_RUNTIME = $(abspath $(BUILD))/hip-stand-in/libamdhip64.so.7

network-test: ready plugins
	@scripts/setup --packages iproute2
	$(MAKE) -C tests/hip-stand-in BUILD="$(abspath $(BUILD))" "$(STAND_IN_RUNTIME)"
	tests/network/run "$(BUILD)" $(ONLY)
	$(if $(ONLY),,$(CARGO_TEST) --test doctor -- --ignored namespaces::)

network-bench: ready
	python3 tests/network/scale.py "$(BUILD)/bin/oxccl"

# Few ranks and a slower NIC still, so that 2 cores keep up.
SLOW_NIC_FLAGS ?= --layouts 4x1,2x2 --sizes 1K,1M --slowdown 20 --iters 2 --repeats 1

slow-nic-bench: ready
	OXCCL_BACKEND=host python3 tests/network/slow_nic.py "$(BUILD)/bin/oxccl" \
	    --folder "$(BUILD)/slow-nic" $(SLOW_NIC_FLAGS)

PROXY_BENCH = $(abspath $(BUILD))/proxy-bench

proxy-bench: ready
	@mkdir -p "$(PROXY_BENCH)"
	$(CC) -O2 -shared -fPIC -o "$(PROXY_BENCH)/slow.so" tests/network/slow_nic.c
	$(CXX) -std=c++20 -O2 -Wall -Wextra -Iinclude -Ikernels-hip -o "$(PROXY_BENCH)/run" \
	    tests/network/proxy_bench.cpp "$(BUILD)/lib/librccl.so.1" "-Wl,-rpath,$(abspath $(BUILD))/lib"
	NCCL_MIN_CTAS=8 "$(PROXY_BENCH)/run" rate "$(PROXY_BENCH)/slow.so" 3
	NCCL_MIN_CTAS=8 "$(PROXY_BENCH)/run" rate "$(PROXY_BENCH)/slow.so" 33
	"$(PROXY_BENCH)/run" links 33
	"$(PROXY_BENCH)/run" communicators 200
