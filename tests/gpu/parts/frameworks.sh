#!/usr/bin/env bash
# Unmodified frameworks, with the library preloaded.
# shellcheck disable=SC2154 # tests/gpu/run sources this file, and shares its variables.

ddp_test() {
    within 90 env "LD_PRELOAD=$library" NCCL_DEBUG=INFO python3 -m torch.distributed.run \
        --standalone --local-addr 127.0.0.1 --nproc-per-node "$1" --no-python \
        "${rank_prefix[@]}" python3 -u "$here/../../examples/ddp.py" &&
        logged "$1" "matching losses on each rank" 'losses match' &&
        logged "$1" "$library on each rank" -F "carried by $library" &&
        { $control || logged "$1" "oxccl's tally" -E 'oxccl.*\b[1-9][0-9]* operations'; }
}

part_ddp() {
    needs ddp PyTorch has_module torch || return 0
    start_mps
    for ranks in 2 4; do
        run_test "ddp-$ranks" ddp_test "$ranks"
    done
}

# framework_test MODULE JOB_OPTION...
framework_test() {
    local variables=("LD_PRELOAD=$library") status=0
    if $control; then
        # The blocks of several communicators on every rank must fit on one GPU at once.
        variables+=(NCCL_MAX_CTAS=8)
    else
        variables+=(NCCL_DEBUG=INFO "NCCL_DEBUG_SUBSYS=INIT,COLL")
    fi
    within 180 env "${variables[@]}" python3 "$here/frameworks/$1_job.py" "${@:2}" \
        "${scenarios[@]}" || status=1
    sed -nE 's/^(ok|FAIL|not run) /      &/p' "$log"
    ((status == 0)) && logged 2 "$library on each rank" -F "carried by $library" &&
        { $control || logged 2 "calls reaching oxccl" -E \
            'INFO \w+: opCount .* - rank [0-9]+: .*( x |bytes with)'; }
}

part_frameworks() {
    start_mps
    if needs frameworks PyTorch has_module torch; then
        run_test frameworks-torch framework_test torch
        $control || run_test frameworks-torch-slow-rank within 70 env "LD_PRELOAD=$library" \
            python3 "$here/frameworks/torch_slow_rank.py" "$build/bin/oxccl"
    fi
    if needs frameworks JAX has_module jax; then
        run_test frameworks-jax framework_test jax --ranks 2
    fi
    if needs frameworks CuPy has_module cupy; then
        run_test frameworks-cupy framework_test cupy
    fi
}
