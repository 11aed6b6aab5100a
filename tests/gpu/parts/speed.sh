#!/usr/bin/env bash
# Measurements beside the peer.
# shellcheck disable=SC2154 # tests/gpu/run sources this file, and shares its variables.

compare_test() {
    local ranks=$1 json=${log%.log}
    # The cap lets the blocks of all ranks fit on one GPU at once.
    local bench=(env "NCCL_MAX_CTAS=$((128 / ranks))" "$build/bin/oxccl" bench --ranks "$ranks")
    bench+=(--library "$library" --library "$peer" -T 30)
    # Small calls come from a graph, or the cost of launching would hide the kernels'.
    within 60 "${bench[@]}" --sizes 1K,1M -n 20 -G 10 --json "$json-small.json" &&
        within 60 "${bench[@]}" --sizes 256M -n 5 -w 2 --json "$json-large.json" &&
        within 10 python3 "$here/compare.py" "$json-small.json" "$json-large.json" &&
        sed -n 's/.* ours .* us, peer /      &/p' "$log"
}

part_compare() {
    needs compare "--peer LIBRARY, without --control" test "${peer:-$library}" != "$library" ||
        return 0
    start_mps
    for ranks in 2 4 "$most_ranks"; do
        run_test "compare-$ranks" compare_test "$ranks"
    done
}

part_figures() {
    measures figures || return 0
    start_mps
    run_test figures shown 600 python3 "$here/figures.py" "$build/bin/oxccl" "$library" "$peer" \
        "$logs/figures" "${figures_flags[@]}"
}

part_steps() {
    measures steps && needs steps PyTorch has_module torch || return 0
    start_mps
    run_test steps shown 300 python3 "$here/step_time.py" "$library" "$peer" "$logs/steps" \
        "${steps_flags[@]}"
}

part_tune() {
    ((${#named[@]})) && needs tune "our library, not --control" test "$control" = false || return 0
    start_mps
    run_test tune shown 600 python3 "$here/tune.py" "$build/bin/oxccl" --ranks 4 -T 30
}

part_slow-nic() {
    ((${#named[@]})) || return 0
    needs slow-nic "a C compiler" has "${CC:-cc}" || return 0
    start_mps
    run_test slow-nic shown 900 python3 "$here/../network/slow_nic.py" "$build/bin/oxccl" \
        --library "$library" ${peer:+--peer "$peer"} --folder "$logs/slow-nic" \
        "${slow_nic_flags[@]}"
}
