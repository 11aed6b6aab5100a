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

ragged_test() {
    local -x TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_VMODULE=ragged_all_to_all_thunk=3
    # XLA's device kernel takes a block for every SM that it sees, and each waits for its peer's.
    local -x CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=$((gpus > 1 ? 100 : 40))
    local ways=(stores_to_windows device_kernel)
    if ((${#scenarios[@]})); then
        framework_test jax_ragged --ranks 2
        return
    fi
    # For puts XLA registers a buffer that does not start on 4,096 bytes, which NCCL refuses.
    $control || ways=(puts "${ways[@]}")
    # XLA would take another way in silence.
    framework_test jax_ragged --ranks 2 "${ways[@]}" &&
        logged 2 "stores to windows" -F '(One-Shot NCCL) FINISHED' &&
        logged 2 "the device kernel" -F 'Device kernel: lsa_size=2' &&
        { $control || logged 2 puts -F 'using Put+Signal path'; }
}

part_symmetric() {
    start_mps
    if $control; then
        skip symmetric-torch "NCCL 2.29 and later refuse the device communicator of PyTorch 2.11"
    elif needs symmetric PyTorch has_module torch; then
        run_test symmetric-torch framework_test torch_symmetric --ranks 4
    fi
    if needs symmetric JAX has_module jax; then
        run_test symmetric-jax ragged_test
    fi
}

part_bindings() {
    needs bindings PyTorch has_module torch || return 0
    start_mps
    if needs bindings "nccl4py, installed or in --packages DIR" has_module nccl; then
        run_test bindings-nccl4py framework_test nccl4py --ranks 4
        # NCCL's puts need RDMA between hosts.
        $control || run_test bindings-nccl4py-hosts framework_test nccl4py --ranks 4 --hosts 2
    fi
    if needs bindings "vLLM, installed or in --packages DIR" has_module vllm; then
        run_test bindings-vllm framework_test vllm --ranks 4
    fi
}
