# make plugins              the transports as plugins for NCCL and RCCL, in $(BUILD)/lib

PLUGINS := socket verbs

.PHONY: plugins
plugins:
	$(CARGO) build --release $(CARGO_FLAGS) --lib
	@$(foreach name,$(PLUGINS), \
	    scripts/put 755 "$(RELEASE)/liboxccl_$(name)_plugin.so" \
	        "$(BUILD)/lib/libnccl-net-oxccl-$(name).so" && \
	    ln -sfn libnccl-net-oxccl-$(name).so "$(BUILD)/lib/librccl-net-oxccl-$(name).so" &&) true
