// What a rank's kernels keep between launches, and what they tell the host. Like abi.h, it has Rust
// declarations that `make bindings` rewrites.
#pragma once

#include "abi.h"

namespace ox {

// Calls are added up by kind. A collective's is the top field of its signature.
constexpr u32 kCallKinds = 16;
constexpr u32 kLocalP2pTotals = 14, kRemoteP2pTotals = 15;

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
    // The rest starts at 0, and belongs to prims/call_log.h.
    u64 reports_ends;     // The host sets it to have every launch tell of its end.
    u64 blocks_ended[4];  // Only then: of the collectives, and of local, remote and pooled p2p.
    u64 staying_blocks;   // These two by exec/lone_receive.h. They are 0 between launches.
    u64 blocks_told;
    u64 copied_calls;  // By exec/copy_engines.h.
    u64 ended[2];      // By Traffic: the clock when the latest launch ended.
    Line totals[kCallKinds];
};

enum FaultKind : u64 {
    kNoFault,
    kPeerGone,
    kMismatch,
    kSuspended,
    kDamaged,    // `their_signature` holds a control word that no peer would write.
    kOutOfStep,  // The peer sent the chunk for another collective with the same signature.
};

constexpr u32 kRecentCalls = 512;

// What stands for the signature of a launch of sends and receives: these bits below their bytes.
constexpr u64 kP2pLaunch = 1, kHasSends = 2, kHasReceives = 4;
constexpr u32 kP2pBytesShift = 3;

// A collective, or a launch of sends and receives. Times are ticks of the device's clock.
struct CallEntry {
    Line call;   // Its signature, and that xor its number and the time when it began.
    Line times;  // When it began, and when the launch before ended.
};

// What a rank assumes of a call on the copy engines. A tag is twice the call's number, plus 1.
struct CopyClaim {
    u64 tag;
    u64 signature;
    u64 place;
};

constexpr u32 kGatesInWord = 4;

// A rank's gates with some of its peers. Each is 1 while it is open. They are packed because a
// stream takes about as long for each word that it awaits or writes.
struct GateWord {
    u8 ready[kGatesInWord];  // The peer's buffers may be read. This rank waits for it.
    u8 done[kGatesInWord];   // This rank has read them. The peer waits for it.
};

// See exec/copy_engines.h. The local peers' devices use it too.
struct CopyState {
    u64 current;    // The tag of the call under way, or 0.
    u64 withdrawn;  // If not 0, the rank gave up the call with this tag, because of `culprit`.
    u64 culprit;
    u64 missed;  // The place of the latest claim that some peer did not share.
    u64 copied;  // Counts the calls that ran on the copy engines.
    u64 unused;
    CopyClaim claims[2];  // By the parity of the call's number.
    GateWord gates[kMaxLinks / kGatesInWord];
};

// The start of the status page: host memory that the host and a running kernel both use.
struct Status {
    u64 stop;
    u64 gone;
    u64 fault;
    u64 fault_peer;
    u64 our_signature;
    u64 their_signature;
    // By Traffic: the number of the latest collective that a kernel began, and of the latest launch
    // of sends and receives.
    u64 begun[2];
    // By Traffic: what a thread waits for, and the call's signature. A thread that has waited a
    // while writes them again and again, and never clears them.
    Line waits[2];
    u64 direct_calls;  // Counts the collectives that ran with no staging.
    u64 progress[2];   // By Traffic. It changes now and then while a long call advances.
    u64 ended[2];      // By Traffic: when the latest launch ended that told of it.
    u64 unused[7];
    Line totals[kCallKinds];  // Calls and bytes.
    // The collectives, then the sends and receives. Call `n` is at `n % kRecentCalls`.
    CallEntry recent[2 * kRecentCalls];
    // For the same calls: when one was last seen in a long wait, above the peer's 16 bits.
    u64 waited[2 * kRecentCalls];
    CopyState copies;
};

static_assert(sizeof(DeviceComm) == 3952 && sizeof(Status) == 41632);
static_assert(__builtin_offsetof(Status, waits) % sizeof(Line) == 0 &&
              __builtin_offsetof(Status, totals) % sizeof(CallEntry) == 0);

}  // namespace ox
