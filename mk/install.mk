# make install PREFIX=DIR   set up, build, and install; DESTDIR stages the tree
# make dist                 set up, build, and pack a tarball and a wheel, in $(BUILD)/dist
# make install-test         make dist, then install and use each package outside the checkout

# Not every shell expands a ~ that follows PREFIX=.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))

.PHONY: install dist install-test

install: ready
	@scripts/install "$(BUILD)" "$(DESTDIR)$(PREFIX)"
	@echo "Installed oxccl in $(DESTDIR)$(PREFIX)"

dist: ready
	@scripts/setup --test
	rm -rf "$(BUILD)/dist"
	scripts/install "$(BUILD)" "$(BUILD)/dist/tree"
	python3 packaging/dist.py "$(BUILD)/dist/tree" "$(BUILD)/dist"
	rm -rf "$(BUILD)/dist/tree"

install-test: dist
	@scripts/setup --packages cmake git pkg-config python3-venv
	tests/install/run "$(BUILD)" $(ONLY)
