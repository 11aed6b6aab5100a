#!/usr/bin/env bash
# Runs tests within their time limits, and counts them.
# shellcheck disable=SC2154 # tests/gpu/run sources this file, and shares its variables.

passed=0 failed=0 skipped=0 child='' hung=false log=''

# within SECONDS COMMAND...: appends to the test's log, and ends the command's whole process group
# at the limit. It waits on a background job, since bash defers signals during a foreground one.
within() {
    local seconds=${limit:-$1} status=0
    echo "+ ${*:2}" >>"$log"
    timeout --kill-after 10 "$seconds" "${@:2}" </dev/null >>"$log" 2>&1 &
    child=$!
    wait "$child" || status=$?
    child=''
    case $status in
        0) return 0 ;;
        124 | 137) hung=true && complain "killed, or still running after $seconds s" ;;
        *) complain "exit status $status" ;;
    esac
}

# shown SECONDS COMMAND...: as `within`, but tables go to the suite's own output, row by row.
shown() {
    within "$1" bash -c 'exec "$@" >&3' - "${@:2}" 3>&1
}

stop_command() {
    [[ -z $child ]] || { kill "$child" && wait "$child"; } || true
}

complain() {
    echo "$*" >>"$log"
    return 1
}

# logged COUNT WHAT GREP_ARGUMENT...: at least COUNT lines of the test's output must match.
logged() {
    (($(grep -v '^+ ' "$log" | grep -c "${@:3}") >= $1)) || complain "the log does not show $2"
}

skip() {
    echo "skip  $1: $2"
    skipped=$((skipped + 1))
}

# run_test NAME FUNCTION ARGUMENT...
run_test() {
    local name=$1 start=$SECONDS
    [[ $name =~ $only ]] || return 0
    # One hang usually means that the rest of its part would each use up their limit too.
    if $hung; then
        skip "$name" "an earlier test of this part hung"
        return
    fi
    log=$logs/$name.log
    : >"$log"
    if "${@:2}"; then
        echo "ok    $name ($((SECONDS - start)) s)"
        passed=$((passed + 1))
    else
        echo "FAIL  $name ($((SECONDS - start)) s): $log"
        tail -n 12 "$log" | cut -c 1-200 | sed 's/^/      /'
        failed=$((failed + 1))
        # A client that dies in a kernel can leave the MPS server unusable.
        if [[ -n $mps_folder ]]; then
            stop_mps
            start_mps
        fi
    fi
}

# needs PART WHAT COMMAND...: whether the part can run.
needs() {
    "${@:3}" >/dev/null 2>&1 && return
    if ((${#named[@]})); then
        echo "FAIL  $1: needs $2"
        failed=$((failed + 1))
    else
        skip "$1" "needs $2"
    fi
    return 1
}

# measures PART: whether a part that runs only by name, and beside the peer, is to run.
measures() {
    ((${#named[@]})) &&
        needs "$1" "--peer LIBRARY, without --control" test "${peer:-$library}" != "$library"
}
