# make model-test           set up, and check the protocols under a weak memory model
# make chaos-test           set up, build, and kill, pause, cut off, starve and wear out ranks

.PHONY: model-test chaos-test

# The tests make network and mount namespaces, which takes root in a user namespace at least.
CHAOS = $(if $(filter 0,$(shell id -u)),,unshare --map-root-user) env PATH="$$PATH:/usr/sbin:/sbin" \
    OXCCL_TEST_LIBRARY="$(abspath $(BUILD))/lib/librccl.so.1"
CHAOS_TESTS = "$(RELEASE)/oxccl-chaos"
CHAOS_STAND_IN = $(abspath $(BUILD))/hip-stand-in

model-test: setup
	$(CARGO) test --locked --manifest-path tests/model/Cargo.toml \
	    --target-dir "$(CARGO_TARGET_DIR)/model"

# Most of the ranks are asleep at any time.
chaos-test: ready
	@scripts/setup --packages iproute2
	$(CHAOS) OXCCL_BACKEND=host $(CHAOS_TESTS) --test-threads 6 $(ONLY)
	$(MAKE) -C tests/hip-stand-in BUILD="$(abspath $(BUILD))" "$(CHAOS_STAND_IN)/libamdhip64.so.7"
	$(CHAOS) OXCCL_BACKEND=hip OXCCL_TEST_STAND_IN=1 LD_LIBRARY_PATH="$(CHAOS_STAND_IN)" \
	    OXCCL_TEST_SEEDS=48..60 $(CHAOS_TESTS) --test-threads 4 --skip many_calls $(ONLY)
