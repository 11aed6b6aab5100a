# make sanitize             set up, build, and test under ASan, LSan and UBSan
# make sanitize-threads     set up, build, and test under TSan, with ranks as threads
# make sanitize-build       only the build, in $(BUILD)/sanitize; needs no network
# make sanitize-check       only the tests, or the parts of tests/sanitize/run that ONLY names

SANITIZE_PACKAGES := libclang-rt-22-dev llvm-22 libibverbs-dev
SANITIZE_CC ?= $(or $(OXCCL_CLANG),clang-22)
SANITIZE_CXX ?= $(SANITIZE_CC) --driver-mode=g++
SANITIZER ?= address
# Only the suite and its reference model repay the time that optimising takes.
SANITIZE_CARGO := $(CARGO_FLAGS) $(foreach name,harness conformance, \
    --config profile.dev.package.oxccl-$(name).opt-level=1)

ifeq ($(SANITIZER),thread)
SANITIZE_NAME := sanitize-threads
SANITIZE_CHECKS := thread
# TSan must see the standard library's own locks.
SANITIZE_CARGO += -Zbuild-std
SANITIZE_TESTS := api
export __CARGO_TESTS_ONLY_SRC_ROOT := $(or $(shell scripts/rust-source),$(error TSan needs Rust's source))
else
SANITIZE_NAME := sanitize
SANITIZE_CHECKS := address,undefined
# The feature tells ASan when the seeded scheduler changes stacks.
SANITIZE_CARGO += --features corosensei/sanitizer
SANITIZE_TESTS := api plugins verbs
endif

SANITIZE_OUT := $(abspath $(BUILD))/$(SANITIZE_NAME)
SANITIZE_COMPILE := $(CURDIR)/tests/sanitize/bin/cc
# With a target named, build scripts and macros are built plainly.
SANITIZE_TARGET = $(shell $(CARGO) -vV | sed -n 's/^host: //p')
SANITIZE_BUILT = $(CARGO_TARGET_DIR)/$(SANITIZE_NAME)/$(SANITIZE_TARGET)/debug
SANITIZE_FLAGS := -fsanitize=$(SANITIZE_CHECKS) -fno-sanitize-recover=all \
    -fno-omit-frame-pointer -gline-tables-only
# Both languages use clang's runtime, which sees a system call only if it goes through libc. The
# kernels, inlined as for a GPU, would take minutes.
SANITIZE_ENV = SANITIZER=$(SANITIZER) SANITIZE_CC="$(SANITIZE_CC)" SANITIZE_CXX="$(SANITIZE_CXX)" \
    SANITIZE_FLAGS="$(SANITIZE_FLAGS)" CC="$(SANITIZE_CC)" CXX="$(SANITIZE_CC)" \
    CFLAGS="$(SANITIZE_FLAGS)" CXXFLAGS="$(SANITIZE_FLAGS) -O1 -Dalways_inline=" \
    RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=$(SANITIZER) -Zexternal-clangrt --cfg rustix_use_libc \
    -Cforce-frame-pointers=yes -Clinker=$(SANITIZE_COMPILE)" \
    CARGO_BUILD_TARGET=$(SANITIZE_TARGET) CARGO_TARGET_DIR="$(CARGO_TARGET_DIR)/$(SANITIZE_NAME)" \
    CARGO_PROFILE_DEV_OPT_LEVEL=0 OXCCL_GPU_TARGETS="$${OXCCL_GPU_TARGETS-none}"

.PHONY: sanitize sanitize-threads sanitize-build sanitize-check

sanitize:
	@scripts/setup --packages $(SANITIZE_PACKAGES)
	@$(MAKE) sanitize-build sanitize-check

sanitize-threads:
	@$(MAKE) sanitize SANITIZER=thread

sanitize-build:
	$(SANITIZE_ENV) $(CARGO) build $(SANITIZE_CARGO) --lib $(COMMANDS:%=--bin %) \
	    $(SANITIZE_TESTS:%=--test %)
	$(SANITIZE_ENV) CC="$(SANITIZE_COMPILE)" \
	    scripts/link "$(SANITIZE_BUILT)/liboxccl.a" "$(SANITIZE_OUT)/lib" $(SONAMES)
	@$(foreach name,$(COMMANDS), \
	    scripts/put 755 "$(SANITIZE_BUILT)/$(name)" "$(SANITIZE_OUT)/bin/$(name)" &&) true
	scripts/loader-modules "$(SANITIZE_OUT)/lib/oxccl"

sanitize-check:
	$(SANITIZE_ENV) $(MAKE) BUILD="$(SANITIZE_OUT)" OXCCL_CLANG="$(SANITIZE_COMPILE)" \
	    "$(SANITIZE_OUT)/rdma-stand-in/libibverbs.so.1"
	$(SANITIZE_ENV) SANITIZE_CARGO="$(SANITIZE_CARGO)" tests/sanitize/run "$(SANITIZE_OUT)" $(ONLY)
