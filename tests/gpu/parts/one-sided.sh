#!/usr/bin/env bash
# Device kernels, puts and copy engines, whose scripts stand alone.
# shellcheck disable=SC2154 # tests/gpu/run sources this file, and shares its variables.

part_device-api() {
    needs device-api "our library, not --control" test "$control" = false &&
        needs device-api "an NVIDIA GPU" test "$OXCCL_BACKEND" = cuda &&
        needs device-api "--nccl-tests DIR" test -x "$nccl_tests/alltoall_perf" &&
        needs device-api "Open MPI" has mpirun || return 0
    start_mps
    run_test device-api shown 600 "$here/device-api" --library "$library" \
        ${peer:+--peer "$peer"} --logs "$logs" "${nccl_tests_builds[@]}"
}

# put_time_test LIBRARY ARGUMENT...
put_time_test() {
    echo "Puts by $1, on $2 host(s):"
    shown 60 env "LD_PRELOAD=$1" "$logs/put_time" "${@:2}"
}

part_puts() {
    measures puts && needs puts nvcc has nvcc || return 0
    start_mps
    run_test puts-build within 60 nvcc -O2 "-I$here/../../include" -o "$logs/put_time" \
        "$here/put_time.c" "-L$build/lib" -l:libnccl.so.2
    run_test puts put_time_test "$library" 1
    run_test puts-peer put_time_test "$peer" 1
    # NCCL's puts need RDMA between hosts.
    run_test puts-hosts put_time_test "$library" 2 $((16 << 20))
}

part_copy-engines() {
    measures copy-engines && needs copy-engines PyTorch has_module torch || return 0
    start_mps
    run_test copy-engines shown 120 python3 -m torch.distributed.run --standalone \
        --local-addr 127.0.0.1 --nproc-per-node "$most_ranks" "$here/copy_engines.py" \
        "$library" "$peer"
}
