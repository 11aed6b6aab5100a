# make bindings         set up, and rewrite the Rust declarations that are generated from C headers
# make bindings-test    set up, generate them again, and fail if the committed ones differ
# BINDINGS=kernel limits either to kernels-hip/abi.h, and then needs no other project's headers.

BINDINGS ?= kernel verbs hip
BINDINGS_OUT := $(CARGO_TARGET_DIR)/bindings
BINDINGS_FILE_kernel := src/kernel_abi/generated.rs
BINDINGS_FILE_verbs := net-plugins/verbs/src/ibv/abi.rs
BINDINGS_FILE_hip := src/device/gpu/generated.rs
BINDINGS_GENERATOR := LIBCLANG_PATH=$${LIBCLANG_PATH:-/usr/lib/llvm-22/lib} \
    CLANG_PATH=$$(command -v $(or $(OXCCL_CLANG),clang-22)) "$(BINDINGS_OUT)/debug/oxccl-bindings"

.PHONY: bindings bindings-test bindings-generator bindings-kernel bindings-verbs bindings-hip

bindings: $(BINDINGS:%=bindings-%)
	@$(foreach name,$(BINDINGS),\
	    scripts/put 644 "$(BINDINGS_OUT)/$(name).rs" $(BINDINGS_FILE_$(name)) &&) true

bindings-test: $(BINDINGS:%=bindings-%)
	@$(foreach name,$(BINDINGS),diff -u $(BINDINGS_FILE_$(name)) "$(BINDINGS_OUT)/$(name).rs" &&) \
	    true || { echo "the generated declarations are stale; run make bindings" >&2; exit 1; }

bindings-generator:
	@scripts/setup --packages libclang1-22
	@rustfmt --version >/dev/null 2>&1 || scripts/setup --packages rustfmt-web
	$(CARGO) build --locked --manifest-path tests/bindings/Cargo.toml --target-dir "$(BINDINGS_OUT)"

bindings-kernel: bindings-generator
	$(BINDINGS_GENERATOR) kernel >"$(BINDINGS_OUT)/kernel.rs"

bindings-verbs: bindings-generator
	@scripts/setup --packages libibverbs-dev
	$(BINDINGS_GENERATOR) verbs >"$(BINDINGS_OUT)/verbs.rs"

bindings-hip: bindings-generator
	@scripts/setup --pip
	headers=$$($(ROCM_PYTHON) tests/rocm/bindings.py --oldest-headers) && \
	    $(BINDINGS_GENERATOR) hip "-I$$headers" >"$(BINDINGS_OUT)/hip.rs"
