# make bootstrap-test       set up, build, and test init and control messages between namespaces

.PHONY: bootstrap-test
bootstrap-test:
	@scripts/setup --packages iproute2 util-linux hostname
	$(CARGO_TEST) --lib -- --ignored control::tests --skip ::test_rank:: --test-threads 4
	$(CARGO_TEST) --test settings -- --ignored
