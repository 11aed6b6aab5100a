# make fuzz                 set up, build, and run each fuzz target for $(FUZZ_SECONDS) seconds

FUZZ_SECONDS ?= 60

.PHONY: fuzz
# The code under test has no `unsafe`, so a stable compiler with no sanitizer will do.
fuzz: setup
	@test -x .tools/bin/cargo-fuzz || $(CARGO) install --locked --root .tools cargo-fuzz
	@$(foreach name,wire settings, \
	    OXCCL_GPU_TARGETS=none .tools/bin/cargo-fuzz fuzz run --fuzz-dir tests/fuzz \
	        --sanitizer none $(name) -- \
	        -seed=1 -max_total_time=$(FUZZ_SECONDS) &&) true
