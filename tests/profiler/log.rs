//! The INFO lines: the phrases that guides search for, and one name for a communicator.

use crate::application::{enter, run, usual_calls};

#[test]
fn lines_have_nccls_phrases_and_name_their_communicator() {
    enter(usual_calls);
    let printed = run(&[("NCCL_DEBUG_SUBSYS", "ALL")]);
    let hash = printed.hash();
    assert!(u64::from_str_radix(&hash[2..], 16).is_ok_and(|hash| hash >> 60 != 0), "{hash}");
    for line in [
        "INFO Bootstrap: Using loopback",
        "INFO Channel 00/0 : 1[0] -> 0[0] via SHM/direct",
        "INFO comm * rank 1 nRanks 2 nNodes 1 localRanks 2 localRank 1",
        "INFO ncclCommInitRank comm * rank 1 nranks 2 cudaDev 0 busId 0 commId * - Init COMPLETE",
        "count 20 datatype 2 op 2 root 0 comm * [nranks=2] stream 0x0 - rank 1: allreduce(20 x int32, max)",
        "count 4 datatype 2 op 0 root 0 comm * [nranks=2] stream 0x0 - rank 1: send of 16 bytes with rank 0",
        "INFO Broadcast: 12 Bytes -> Algo one-shot proto LL channel{Lo..Hi}={0..0} comm * - rank 1: ",
        "INFO comm * rank 1 nranks 2 cudaDev 0 busId 0 - Destroy COMPLETE",
    ] {
        assert_eq!(printed.after(&line.replace('*', hash)).len(), 1, "{line} in:\n{}", printed.0);
    }
    assert_eq!(printed.after("INFO Broadcast: opCount 2 sendbuff 0x").len(), 2);
    assert!(!printed.0.contains(" { "), "a line is a dump of a struct:\n{}", printed.0);
}
