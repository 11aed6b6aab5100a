#!/usr/bin/env bash
# NVIDIA's nccl-tests, unmodified.
# shellcheck disable=SC2154 # tests/gpu/run sources this file, and shares its variables.

readonly collectives=(all_reduce reduce broadcast all_gather reduce_scatter alltoall gather scatter
    sendrecv)

# nccl_test COLLECTIVE RESULT_ROWS FLAG...
nccl_test() {
    local ranks=4 variables=("LD_PRELOAD=$library" "NCCL_DEBUG=${nccl_tests_debug:-VERSION}")
    ((gpus >= ranks)) || variables+=(NCCL_TESTS_DEVICE=0)
    within 45 mpirun --allow-run-as-root --oversubscribe --bind-to none -np "$ranks" \
        "${rank_prefix[@]}" env "${variables[@]}" "$nccl_tests/$1_perf" -c 1 "${@:3}" &&
        logged "$2" "$2 rows with 0 wrong" -E '^ *[0-9]+ +[0-9]+ .* 0( +[^ ]+){3} +(0|N/A) *$' &&
        logged 1 "a clean summary" -E '^# Out of bounds values *: 0 OK' &&
        { $control || logged 1 "that oxccl ran" -F "at $library, $OXCCL_BACKEND back end"; }
}

part_nccl-tests() {
    needs nccl-tests "--nccl-tests DIR" test -x "$nccl_tests/all_reduce_perf" &&
        needs nccl-tests "Open MPI" has mpirun || return 0
    start_mps
    local sweep=(-b 8 -e 256M -f 2 -w 1 -n 2) sizes=26 types=12 operators
    for collective in "${collectives[@]}"; do
        [[ $collective == *reduce* ]] && operators=6 || operators=1
        run_test "nccl-tests-$collective" nccl_test "$collective" "$sizes" "${sweep[@]}"
        run_test "nccl-tests-$collective-graph" nccl_test "$collective" "$sizes" "${sweep[@]}" -G 2
        run_test "nccl-tests-$collective-types" nccl_test "$collective" $((3 * types * operators)) \
            -d all -o all -b 1K -e 16M -f 128 -w 0 -n 1
    done
}
