# make sanitize             set up, build, and test under ASan, LSan and UBSan
# make sanitize-build       only the build, in $(BUILD)/sanitize; needs no network
# make sanitize-check       only the tests, or those in ONLY="planted api verbs"

SANITIZE_PACKAGES := libclang-rt-22-dev llvm-22 libibverbs-dev
SANITIZE_CC ?= $(or $(OXCCL_CLANG),clang-22)
SANITIZE_CXX ?= $(SANITIZE_CC) --driver-mode=g++

SANITIZE_OUT := $(abspath $(BUILD))/sanitize
SANITIZE_COMPILE := $(CURDIR)/tests/sanitize/bin/cc
# With a target named, build scripts and macros are built plainly.
SANITIZE_TARGET = $(shell $(CARGO) -vV | sed -n 's/^host: //p')
SANITIZE_BUILT = $(CARGO_TARGET_DIR)/sanitize/$(SANITIZE_TARGET)/debug
SANITIZE_FLAGS := -fsanitize=address,undefined -fno-sanitize-recover=all \
    -fno-omit-frame-pointer -gline-tables-only
# Both languages use clang's runtime. The kernels, inlined as for a GPU, would take minutes.
SANITIZE_ENV = SANITIZE_CC="$(SANITIZE_CC)" SANITIZE_CXX="$(SANITIZE_CXX)" \
    SANITIZE_FLAGS="$(SANITIZE_FLAGS)" CC="$(SANITIZE_CC)" CXX="$(SANITIZE_CC)" \
    CFLAGS="$(SANITIZE_FLAGS)" CXXFLAGS="$(SANITIZE_FLAGS) -O1 -Dalways_inline=" \
    RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address -Zexternal-clangrt \
    -Cforce-frame-pointers=yes -Clinker=$(SANITIZE_COMPILE)" \
    CARGO_BUILD_TARGET=$(SANITIZE_TARGET) CARGO_TARGET_DIR="$(CARGO_TARGET_DIR)/sanitize" \
    CARGO_PROFILE_DEV_OPT_LEVEL=0 OXCCL_GPU_TARGETS=none
# The feature tells ASan when the seeded scheduler changes stacks.
SANITIZE_CARGO := $(CARGO_FLAGS) --features corosensei/sanitizer
SANITIZE_TESTS := $(foreach name,api verbs,--test $(name))

.PHONY: sanitize sanitize-build sanitize-check

sanitize:
	@scripts/setup --packages $(SANITIZE_PACKAGES)
	@$(MAKE) sanitize-build sanitize-check

sanitize-build:
	$(SANITIZE_ENV) $(CARGO) build $(SANITIZE_CARGO) --lib $(COMMANDS:%=--bin %) $(SANITIZE_TESTS)
	$(SANITIZE_ENV) CC="$(SANITIZE_COMPILE)" \
	    scripts/link "$(SANITIZE_BUILT)/liboxccl.a" "$(SANITIZE_OUT)/lib" $(SONAMES)
	@$(foreach name,$(COMMANDS), \
	    scripts/put 755 "$(SANITIZE_BUILT)/$(name)" "$(SANITIZE_OUT)/bin/$(name)" &&) true

sanitize-check:
	$(SANITIZE_ENV) $(MAKE) BUILD="$(SANITIZE_OUT)" OXCCL_CLANG="$(SANITIZE_COMPILE)" \
	    "$(SANITIZE_OUT)/rdma-stand-in/libibverbs.so.1"
	$(SANITIZE_ENV) SANITIZE_CARGO="$(SANITIZE_CARGO)" tests/sanitize/run "$(SANITIZE_OUT)" $(ONLY)
