#!/usr/bin/env bash
# Ranks of this machine as two hosts, over loopback.
# shellcheck disable=SC2034,SC2154 # tests/gpu/run sources this file, and shares its variables.

# over_network FUNCTION ARGUMENT...: the test, whose log must show that the ranks opened a network.
over_network() {
    "$@" && { $control || logged 4 "a network on each rank" -E 'NCCL INFO NET/\w+ has'; }
}

mixed_test() {
    within 30 "${conformance[@]}" mixtures::one_host::a_host_rank &&
        logged 1 "that both tests ran" -F 'ok. 2 passed'
}

# The peer's own collectives, with our socket transport as its plugin.
plugin_test() {
    within 40 env "NCCL_NET_PLUGIN=$1" NCCL_NET=oxccl-socket NCCL_DEBUG=INFO NCCL_MAX_CTAS=8 \
        "$build/bin/oxccl" bench --library "$peer" --ranks 4 --hosts 2 --collective all \
        --sizes 1K,4M -n 2 -w 1 --repeats 1 -T 20 &&
        logged 4 "that each rank used the plugin" -F 'Using network oxccl-socket' &&
        logged 1 "a clean summary" -E '^# Out of bounds values *: 0 OK'
}

part_hosts() {
    local rank_prefix=("$here/on-host" 2) nccl_tests_debug=INFO
    local plugin=$build/lib/libnccl-net-oxccl-socket.so sweep=(-b 8 -e 16M -f 8 -w 1 -n 2)
    start_mps
    if $control; then
        run_test hosts-conformance within 60 "${conformance[@]}" --ranks 4 --hosts 2 collectives::
    else
        run_test hosts-conformance within 60 "${conformance[@]}" --ranks 4 --hosts 2 hosts::
        run_test hosts-mixed-on-one mixed_test
    fi
    if needs hosts "--nccl-tests DIR" test -x "$nccl_tests/all_reduce_perf" &&
        needs hosts "Open MPI" has mpirun; then
        for collective in "${collectives[@]}"; do
            run_test "hosts-$collective" over_network nccl_test "$collective" 8 "${sweep[@]}"
        done
        run_test hosts-all_reduce-graph over_network nccl_test all_reduce 8 "${sweep[@]}" -G 2
        run_test hosts-all_reduce-types over_network nccl_test all_reduce $((2 * 12 * 6)) \
            -d all -o all -b 1K -e 1M -f 1024 -w 0 -n 1
    fi
    if needs hosts PyTorch has_module torch; then
        run_test hosts-ddp over_network ddp_test 4
        run_test hosts-torch over_network framework_test torch --ranks 4 --hosts 2
    fi
    if needs hosts "--peer LIBRARY" test -n "$peer" && needs hosts "$plugin" test -f "$plugin"; then
        run_test hosts-peer-over-our-plugin plugin_test "$plugin"
    fi
}
