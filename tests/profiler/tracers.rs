//! NVTX and roctx ranges, and the table that rocprofiler traces calls by.

use crate::application::{Printed, build, enter, run, usual_calls};

/// With the stand-in as the file `name` on the library path.
fn run_with(name: &str, variables: &[(&str, &str)]) -> Printed {
    let folder = tempfile::tempdir().unwrap();
    build("tracers.c", "-O1", folder.path(), name);
    run(&[&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())], variables].concat())
}

/// Each rank makes each of `expected` once, and ends every range that it begins.
#[track_caller]
fn assert_ranges(printed: &Printed, tool: &str, expected: [String; 6]) {
    let pushed = printed.after(&format!("{tool} push "));
    for range in expected {
        assert_eq!(pushed.iter().filter(|it| **it == range).count(), 2, "{range} in {pushed:#?}");
    }
    assert_eq!(printed.after(&format!("{tool} pop")).len(), pushed.len());
}

#[test]
fn an_nvtx_tool_sees_calls_with_their_bytes_and_communicator() {
    enter(usual_calls);
    let tool = ("NVTX_INJECTION64_PATH", "libtool.so");
    let printed = run_with("libtool.so", &[tool]);
    let (category, name) = printed.after("nvtx category ")[0].split_once(' ').unwrap();
    assert_eq!(name, format!("of NCCL is communicator {}", printed.hash()));
    let ranges = [
        "CommInitRank",
        "GroupEnd",
        "AllReduce 40 in *",
        "AllReduceConfig 80 in *",
        "Send 16 in *",
        "AlltoAll 20 in *",
    ];
    assert_ranges(
        &printed,
        "nvtx",
        ranges.map(|it| format!("NCCL nccl{}", it.replace('*', category))),
    );
    assert!(run_with("libtool.so", &[tool, ("NCCL_NVTX_DISABLE", "1")]).after("nvtx ").is_empty());
}

#[test]
fn roctx_ranges_come_on_request() {
    enter(usual_calls);
    let (library, request) = ("librocprofiler-sdk-roctx.so.1", [("RCCL_LOG_ROCTX", "1")]);
    let printed = run_with(library, &request);
    let rest = format!("bytes, communicator {}", printed.hash());
    let ranges = [
        "CommInitRank",
        "CommDestroy",
        "AllReduce: 40 *",
        "Broadcast: 12 *",
        "Recv: 16 *",
        "AlltoAll: 20 *",
    ];
    assert_ranges(&printed, "roctx", ranges.map(|it| format!("nccl{}", it.replace('*', &rest))));
    assert!(run_with(library, &[]).after("roctx ").is_empty());
}

#[test]
fn calls_go_through_the_table_that_rocprofiler_has_changed() {
    enter(usual_calls);
    let library = "librocprofiler-register.so.0";
    // As HIP loads it, and as a tool needs it before HIP has come.
    for variable in [("LD_PRELOAD", library), ("ROCP_TOOL_LIBRARIES", "libtool.so")] {
        let printed = run_with(library, &[variable]);
        let mut traced = printed.after("traced ");
        traced.sort();
        let calls = [
            "AllReduce",
            "AlltoAll",
            "Broadcast",
            "CommDestroy",
            "GroupEnd",
            "GroupStart",
            "Recv",
            "Send",
        ];
        assert_eq!(traced, calls.map(|call| [call; 2]).concat());
    }
    assert!(run_with(library, &[]).after("traced ").is_empty());
}
