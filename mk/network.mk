# make network-test         set up, build, and run the conformance suite across hosts, over TCP
# make network-bench        set up, build, and measure init time and memory at 16, 64 and 256 ranks

.PHONY: network-test network-bench

STAND_IN_RUNTIME = $(abspath $(BUILD))/hip-stand-in/libamdhip64.so.7

network-test: ready plugins
	@scripts/setup --packages iproute2
	$(MAKE) -C tests/hip-stand-in BUILD="$(abspath $(BUILD))" "$(STAND_IN_RUNTIME)"
	tests/network/run "$(BUILD)" $(ONLY)
	$(if $(ONLY),,$(CARGO_TEST) --test doctor -- --ignored namespaces::)

network-bench: ready
	python3 tests/network/scale.py "$(BUILD)/bin/oxccl"
