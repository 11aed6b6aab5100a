// What a rank's kernels keep between launches, and what they tell the host. Like abi.h, it has Rust
// declarations that `make bindings` rewrites.
#pragma once

#include "abi.h"

namespace ox {

// A rank's private device state. The channels' counters follow it.
struct DeviceComm {
    Address status;
    u64 halted;  // 1 after a failure or a stop, and kSuspended while the links are gone.
    Link links[kMaxLinks];
    // The host sets the rest only once, and the kernels count in it. Rust calls it CallCounts.
    u64 direct_calls;
    u64 p2p_begun;
    // By channel. Every collective runs on channel 0, so that channel's count numbers them.
    u64 collectives_begun[kMaxChannels];
    // By channel; see prims/channel_barrier.h. They start at a multiple of kMaxChannelBlocks.
    u64 arrivals[kMaxChannels];
};

enum FaultKind : u64 {
    kNoFault,
    kPeerGone,
    kMismatch,
    kSuspended,
    kDamaged,    // `their_signature` holds a control word that no peer would write.
    kOutOfStep,  // The peer sent the chunk for another collective with the same signature.
};

constexpr u32 kRecentCalls = 64;

// The start of the status page: host memory that the host and a running kernel both use.
struct Status {
    u64 stop;
    u64 gone;
    u64 fault;
    u64 fault_peer;
    u64 our_signature;
    u64 their_signature;
    u64 collectives_begun;  // The number of the latest collective that a kernel began.
    u64 p2p_begun;          // Counts the launches whose sends and receives a kernel began.
    // By Traffic: what a thread waits for, and the call's signature. A thread that has waited a
    // while writes them again and again, and never clears them.
    Line waits[2];
    u64 direct_calls;  // Counts the collectives that ran with no staging.
    u64 progress[2];   // By Traffic. It changes now and then while a long call advances.
    u64 unused;
    // CollectiveOp `n` writes its signature, and that xor `n`, at `n % kRecentCalls`.
    Line recent[kRecentCalls];
};

static_assert(sizeof(DeviceComm) == 3616 && sizeof(Status) == 1152);
static_assert(__builtin_offsetof(Status, waits) % sizeof(Line) == 0 &&
              __builtin_offsetof(Status, recent) % sizeof(Line) == 0);

}  // namespace ox
