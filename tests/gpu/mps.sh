#!/usr/bin/env bash
# MPS: without it, processes that share an NVIDIA GPU take turns of milliseconds.
# shellcheck disable=SC2154 # tests/gpu/run sources this file, and shares its variables.

mps_folder=''

start_mps() {
    [[ $OXCCL_BACKEND == cuda && -z $mps_folder ]] && ((gpus < most_ranks)) || return 0
    # Private folders leave any daemon of the machine's own alone.
    mps_folder=$(mktemp -d)
    export CUDA_MPS_PIPE_DIRECTORY=$mps_folder CUDA_MPS_LOG_DIRECTORY=$mps_folder
    nvidia-cuda-mps-control -d </dev/null >>"$logs/mps.log" 2>&1 ||
        die "cannot start MPS; see $logs/mps.log"
}

stop_mps() {
    [[ -n $mps_folder ]] || return 0
    timeout 20 nvidia-cuda-mps-control <<<'quit -t 5' >>"$logs/mps.log" 2>&1 ||
        echo "MPS did not confirm that it stopped; see $logs/mps.log"
    cat "$mps_folder"/*.log >>"$logs/mps.log" 2>/dev/null || true
    rm -rf "$mps_folder"
    mps_folder=''
    unset CUDA_MPS_PIPE_DIRECTORY CUDA_MPS_LOG_DIRECTORY
}
