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

# put_times NAME LIBRARY ARGUMENT...: shows put_time's table, and keeps its times, one a line.
put_times() {
    local table=${log%.log}-$1.txt
    # shellcheck disable=SC2016 # The inner shell expands them.
    within 60 bash -c '"$@" >"$0"' "$table" env "LD_PRELOAD=$2" "$logs/put_time" "${@:3}" || return
    echo "      $2, on $3 host(s):"
    sed -nE 's/^ +(bytes|[0-9]+) /      &/p' "$table"
    sed -nE 's/\([^)]*\)//; s/^ *[0-9]+ +([0-9])/\1/p' "$table" | grep -oE '[0-9.]+' >"$table.us"
}

puts_test() {
    within 60 nvcc -O2 "-I$here/../../include" -o "$logs/put_time" "$here/put_time.c" \
        "-L$build/lib" -l:libnccl.so.2 &&
        put_times ours "$library" 1 && put_times peer "$peer" 1 &&
        # NCCL's puts need RDMA or GDRCopy between hosts.
        put_times hosts "$library" 2 $((16 << 20)) || return
    paste "${log%.log}"-{ours,peer}.txt.us | awk '
        { gain = $2 / $1; logs += log(gain); if (NR == 1 || gain < lowest) lowest = gain }
        END {
            mean = exp(logs / NR)
            printf "      %.2f of the peer over %d points; the lowest is %.2f\n", mean, NR, lowest
            exit mean < 0.95
        }' || complain "puts have less than 0.95 of the peer's speed"
}

part_puts() {
    needs puts "--peer LIBRARY, without --control" test "${peer:-$library}" != "$library" &&
        needs puts "an NVIDIA GPU" test "$OXCCL_BACKEND" = cuda &&
        needs puts nvcc has nvcc || return 0
    start_mps
    run_test puts puts_test
}

part_copy-engines() {
    measures copy-engines && needs copy-engines PyTorch has_module torch || return 0
    start_mps
    run_test copy-engines shown 120 python3 -m torch.distributed.run --standalone \
        --local-addr 127.0.0.1 --nproc-per-node "$most_ranks" "$here/copy_engines.py" \
        "$library" "$peer"
}
