# make metrics-test         set up, and have Prometheus scrape a slow job and check the alert rules
# make slow-test            run 100 seeded jobs with a slow rank or link and 100 even ones, and count
#                           the right verdicts; JOBS=N runs fewer. It takes 12 minutes on 2
#                           cores, which must do nothing else. CI runs neither.

.PHONY: metrics-test slow-test

metrics-test: setup
	@scripts/setup --packages prometheus
	$(CARGO_TEST) --test health -- --ignored by_hand_prometheus

JOBS ?= 100
slow-test: setup
	OXCCL_TEST_JOBS=$(JOBS) $(CARGO_TEST) --test health -- --ignored --nocapture by_hand_seeded >/dev/null
