// What the host and the kernels both read. src/kernel_abi/ is the Rust view of the same bytes.
#pragma once

#include "base.h"

namespace ox {

// Ranks that share memory are local to each other; all others are remote, and reached by the
// network.
constexpr u32 kMaxLinks = 64;
constexpr u32 kMaxChannels = 64;
constexpr u32 kSlots = 4;
constexpr u32 kMaxTemplateSteps = 3;
constexpr u32 kMaxScheduleSteps = 8;
constexpr u32 kMaxQueues = 256;
constexpr u32 kArgumentBytes = 4000;
constexpr u32 kLoneTransfers = 4;

enum Shape : u8 { kFused, kPerPeer, kChained };
enum Peers : u8 { kRoot = 1, kNonRoots = 2 };
enum Place : u8 { kNowhere, kFlat, kPart, kZeros };

struct TemplateStep {
    Shape shape;
    u8 stage;
    u8 from;
    u8 to;
    Place input;
    Place output;
};

enum ReducePhase : u8 { kMove, kMerge, kFinish };

// A step with its links and buffers spelled out.
struct ScheduleStep {
    u64 from;
    u64 to;
    Address input;
    Address output;
    u64 total_bytes;
    u32 position;
    u16 first_round;
    u16 end_round;
    u16 stage;
    Shape shape;
    ReducePhase phase;
    Place input_place;
    Place output_place;
    u8 own_position;
    bool input_is_merged;
};

// One direction of a remote link.
struct RemoteEnd {
    Address control;
    Address slots;
    u32 slot_bytes;
    u16 rank;
    u16 sending;
};

// Each variant's hops follow it, and then two ends for each remote link.
struct ScheduleHeader {
    Address order;
    u64 merged_operand;
    u16 parts;
    u16 rotation;
    u16 rounds;
    u16 last_stage;
    u8 interleave_shift;
    u8 widening;
    u8 variants;
    u8 step_count;
    u32 remote_links;
};

enum Protocol : u8 { kLl, kSimple };
enum Format : u8 { kInt8, kInt32, kInt64, kF16, kBf16, kF32, kF64, kE4m3, kE5m2 };
enum RedOp : u8 { kCopy, kSum, kProduct, kLeast };
enum Operand : u8 { kCommon, kOwnValue, kOwnPointer };

struct Reduction {
    Format format;
    RedOp op;
    Operand operand;
    u8 unused;
    // An integer sum is divided by this many ranks, negated for a signed type; 0 for none.
    short divisor;
};

// Whether a call may run on the ranks' own buffers, and whether this rank offers them.
enum Access : u8 { kStaged, kUnregistered, kRegistered, kDirect };

// A rank's buffers, at the addresses that one peer has for them.
struct View {
    Address input;
    Address output;
};

struct Collective {
    Address input;
    Address output;
    u64 part_bytes;
    u64 stride;
    u64 total_bytes;
    u64 operand;
    u64 signature;
    u32 chunk_bytes;
    u32 appendix;
    Reduction reduction;
    Protocol protocol;
    u8 channels;
    u8 root;
    u8 step_count;
    TemplateStep steps[kMaxTemplateSteps];
    u8 lag;
    Access access;
    u8 unused[2];
};

struct P2pOp {
    Address source;
    Address target;
    u64 bytes;
    u64 signature;
    u32 chunk_bytes;
    u16 port;
    u8 first_channel;
    u8 channels;
};

// In a signature. A call that only copies counts bytes, and names its type only for messages.
constexpr u64 kCountsBytes = u64(7) << 53;
constexpr u64 kTypeBits = u64(15) << 56;

enum Traffic : u32 { kCollectives, kP2p };

struct Geometry {
    u32 rank;
    u32 ranks;
    u32 channels;
    u32 ll_buffer_payload;
    u32 slot_bytes[2];
};

struct Task {
    Address device_comm;
    Geometry geometry;
    Traffic traffic;
    u32 offset;
    u32 count;
    u32 blocks;
    u32 remote_ports;
    u32 counts_launch;
};

struct GroupArguments {
    Address spilled;
    u64 inline_words[kArgumentBytes / 8];
};

enum Shortcut : u8 { kNoShortcut, kAllReduceShortcut, kPatternShortcut };

// A call of one round. Both sets may hold this rank, whose word then goes from input to output.
struct Pattern {
    Shortcut shortcut;
    u8 to;
    u8 from;
    u8 unused[5];
    u64 input_stride;
    u64 output_stride;
};

struct SingleArguments {
    Task task;
    Pattern pattern;
    Collective collective;
    P2pOp transfers[kLoneTransfers];
};

struct StoreArguments {
    Address target;
    u64 count;
    u64 words[kArgumentBytes / 8];
};

// Adds `addend` to `sum`, element by element.
struct AddArguments {
    Address sum;
    Address addend;
    u64 bytes;
    u64 one;
    Format format;
    u8 unused[3];
    u32 blocks;
};

struct Link {
    Address inbox;
    Address outbox;
    Address flush;
};

// A rank's private device state. The channels' counters follow it.
struct DeviceComm {
    Address status;
    // 1 after a failure or a stop, and kSuspended while the links are gone.
    u64 halted;
    Link links[kMaxLinks];
    u64 direct_calls;
    u64 p2p_begun;
    // By channel. Every collective runs on channel 0, so that channel's count numbers them.
    u64 collectives_begun[kMaxChannels];
};

enum FaultKind : u64 { kNoFault, kPeerGone, kMismatch, kSuspended, kDamaged, kOutOfStep };

constexpr u32 kRecentCalls = 64;

// Host memory, through which the host and a running kernel speak.
struct Status {
    u64 stop;
    u64 gone;
    u64 fault;
    u64 fault_peer;
    u64 our_signature;
    u64 their_signature;
    u64 collectives_begun;
    u64 p2p_begun;
    Line waits[2];
    u64 direct_calls;
    u64 progress[2];
    u64 unused;
    Line recent[kRecentCalls];
};

// What goes with each chunk.
struct Header {
    u64 signature;
    u64 operand;
    // The signature mixed with a stamp: the channel's count of collectives above the FIFO's of
    // chunks.
    u64 seal;
};

// Offsets within a FIFO's control block.
constexpr u32 kControlBytes = 256;
constexpr u32 kPostedAt = 0;
// A remote link's headers precede their chunks, and the chunks' lengths lie here instead.
constexpr u32 kHeadersAt = 16;
constexpr u32 kFreedAt = 128;
constexpr u32 kBrokenAt = 136;
// Set by a local peer that has failed after offering its buffers.
constexpr u32 kWithdrawnAt = 144;
constexpr u32 kRemoteHeaderBytes = 128;
constexpr u32 kLlBufferHeaderBytes = 128;

static_assert(sizeof(Collective) == 96 && sizeof(P2pOp) == 40 && sizeof(Task) == 56);
static_assert(sizeof(ScheduleStep) == 56 && sizeof(RemoteEnd) == 24 &&
              sizeof(ScheduleHeader) == 32);
static_assert(sizeof(DeviceComm) == 2080 && sizeof(Status) == 1152);

}  // namespace ox
