#!/usr/bin/env bash
# Ranks that die, differ or stall.
# shellcheck disable=SC2154 # tests/gpu/run sources this file, and shares its variables.

# restart_test LATE_RANK LAUNCHER...
restart_test() {
    local dumps=${log%.log}-dumps
    rm -rf "$dumps" && mkdir "$dumps" &&
        within 70 env NCCL_DEBUG=INFO "${@:2}" python3 -m torch.distributed.run --standalone \
            --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1 \
            "$here/frameworks/torch_restart.py" "$dumps" --late "$1" &&
        logged 1 "that rank 1 died" -E 'rank 1 \((job rank 1, )?pid [0-9]+ on [^ ]+\) died' &&
        logged 1 "that there was a stale signal" -F "deleted an earlier attempt's dump signal" &&
        logged 2 "that each rank trained" -F 'trained to the end' &&
        logged 2 "a new dump on each rank" -F 'dumped on a new signal'
}

part_failures() {
    needs failures "our library, not --control" test "$control" = false || return 0
    # A client that is killed under MPS can take the server, and every other client, with it.
    stop_mps
    local -x OXCCL_RECORD_DIR=$logs/records
    if needs failures "--health-tests FILE" test -x "$health_tests"; then
        run_test failures-health within 180 env "OXCCL_TEST_LIBRARY=$library" \
            "OXCCL_TEST_COMMAND=$build/bin/oxccl" "$health_tests" --test-threads 2 \
            --include-ignored --skip with_the_runtime_wedged --skip that_reverses_the_ranks \
            death:: delivery:: mismatch:: names:: stall::
    fi
    needs failures PyTorch has_module torch || return 0
    for fault in killed skips_a_collective never_calls; do
        run_test "failures-torch-$fault" within 45 env "LD_PRELOAD=$library" \
            python3 "$here/frameworks/torch_failures.py" "$fault"
    done
    run_test failures-torch-restart-preloaded restart_test 1 "LD_PRELOAD=$library"
    run_test failures-torch-restart-run restart_test 1 "$build/bin/oxccl" run --
    # Rank 1 asks the store for the unique id before rank 0 has set the new one.
    run_test failures-torch-restart-late-root restart_test 0 "LD_PRELOAD=$library"
    run_test failures-torch-shrink within 45 env "LD_PRELOAD=$library" \
        python3 "$here/frameworks/torch_shrink.py"
}
