# make emulator-test EMULATOR=DIR   set up, build, and run the AMD code on a ready emulator;
#                                   EMULATOR_TEST_FLAGS=--help lists its parts and options

.PHONY: emulator-test

emulator-test:
	$(if $(EMULATOR),,$(error set EMULATOR to a ready rocjitsu; see tests/emulator/README.md))
	@$(MAKE) ready
	@scripts/install-hip
	tests/emulator/run --emulator "$(EMULATOR)" --build "$(BUILD)" $(EMULATOR_TEST_FLAGS)
