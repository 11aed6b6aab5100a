# make scale-test           set up, and check the plans for 1,024 hosts on a simulated network
# make scale-bench          the same, and print the simulated figures of docs/scale.md
# make scale-slow-nic       set up, build, and compare the simulation with the slow NIC

.PHONY: scale-test scale-bench scale-slow-nic

REPLAY = $(BUILD)/scale/replay
UNIT_TESTS = env $(CARGO_TEST) --lib --quiet --

$(REPLAY): tests/scale/replay.cpp
	@scripts/setup --packages libsimgrid-dev
	mkdir -p "$(@D)"
	$(CXX) -std=c++17 -O2 -Wall -Wextra -o "$@" $< -lsimgrid

scale-test: setup $(REPLAY)
	python3 tests/scale/simulate.py --check "$(REPLAY)" $(UNIT_TESTS)

scale-bench: setup $(REPLAY)
	$(UNIT_TESTS) --ignored all_to_all_is_right_on_4096_ranks
	python3 tests/scale/simulate.py $(SCALE_FLAGS) "$(REPLAY)" $(UNIT_TESTS)

scale-slow-nic: ready $(REPLAY)
	$(CC) -O2 -shared -fPIC -o "$(BUILD)/scale/slow.so" tests/network/slow_nic.c
	python3 tests/scale/against_slow_nic.py "$(BUILD)/bin/oxccl" \
	    "$(abspath $(BUILD))/scale/slow.so" "$(REPLAY)" $(UNIT_TESTS)
