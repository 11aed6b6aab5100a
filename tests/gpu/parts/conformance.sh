#!/usr/bin/env bash
# The conformance suite, by itself and under the memory checker.
# shellcheck disable=SC2154 # tests/gpu/run sources this file, and shares its variables.

conformance=("$build/bin/oxccl-conformance" --library "$library")
if $control; then
    conformance+=(--control)
fi

unstaged_test() {
    within 30 env NCCL_DEBUG=INFO "$build/bin/oxccl" bench --library "$library" --ranks 4 -R "$1" \
        --collective all --sizes 8M -n 2 -w 1 --repeats 1 -T 20 &&
        logged 4 "direct calls on each rank" -E 'operations, [1-9][0-9]* with no staging'
}

part_conformance() {
    start_mps
    run_test conformance within 300 "${conformance[@]}" \
        --ranks "2,3,4,$most_ranks" --skip hosts:: --skip mixtures::
    $control && return
    for way in local symmetric; do
        run_test "conformance-unstaged-$way" unstaged_test "$way"
    done
}

memcheck_test() {
    # The library probes the driver with calls that may fail; only memory errors count here.
    within 240 compute-sanitizer --tool memcheck --target-processes all \
        --report-api-errors no --error-exitcode 1 "${conformance[@]}" --ranks 2,3 --quick &&
        logged 1 "a clean summary" 'ERROR SUMMARY: 0 errors'
}

part_memcheck() {
    needs memcheck "our library, not --control" test "$control" = false &&
        needs memcheck "an NVIDIA GPU" test "$OXCCL_BACKEND" = cuda &&
        needs memcheck compute-sanitizer has compute-sanitizer || return 0
    # The sanitizer does not support MPS clients.
    stop_mps
    run_test memcheck memcheck_test
}
