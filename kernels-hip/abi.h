// What the host and the kernels both read. After an edit, `make bindings` rewrites the Rust
// declarations in src/kernel_abi/generated.rs. Structs spell out their padding, as `unused`.
#pragma once

#include "base.h"

namespace ox {

// As many as a signature can name.
constexpr u32 kMaxRanks = 1 << 14;
// Ranks that share memory are local to each other; all others are remote, and reached by the
// network. This bounds the local ranks plus the remote ones that one collective uses.
constexpr u32 kMaxLinks = 64;
constexpr u32 kMaxChannels = 128;
// Slots in a FIFO.
constexpr u32 kSlots = 4;
constexpr u32 kMaxTemplateSteps = 3;
constexpr u32 kMaxScheduleSteps = 28;
// The most FIFOs (ports times channels) that one block can serve in sends and receives.
constexpr u32 kMaxQueues = 256;
// The payload that fits in a kernel's arguments.
constexpr u32 kArgumentBytes = 4000;
// The most chunks that one channel of a pooled link may have been asked to move.
constexpr u32 kMaxRequests = 16;
// The most sends and receives that fit in SingleArguments.
constexpr u32 kMaxShortOps = 4;
// The same in ShortRemoteArguments.
constexpr u32 kMaxShortMessages = 32;
// The most ranks that the shortcuts within a host serve.
constexpr u32 kMaxShortRanks = 8;
// The most blocks that share one channel of a schedule.
constexpr u32 kMaxChannelBlocks = 64;
// The most threads in a block.
constexpr u32 kBlockThreads = 512;

enum Shape : u8 {
    kFused,    // Reduces all sources of this rank's part in rank order, and writes every target.
    kPerPeer,  // Copies each named peer's part, to that peer or from it.
    kChained,  // Adds this rank's input to accumulators that travel unrounded.
};

// A set of ranks, which never includes the one that runs the step.
enum Peers : u8 { kNobody, kRoot, kNonRoots, kAllPeers };
// Peers as bits, which the kernels combine. Rust sees a field of this type as the enum.
using PeerBits = u8;

// Where a rank's part of the data lies in a user buffer.
enum Place : u8 {
    kNowhere,
    kFlat,     // The buffer holds that part alone.
    kPart,     // The buffer holds every rank's part.
    kZeros,    // There is no buffer: the input is all zeros.
    kScratch,  // A ScratchRing holds the chunk. The step's address is the ring's offset.
};

// What a step sends at one stage is received at the next.
struct TemplateStep {
    Shape shape;
    u8 stage;
    PeerBits from;
    PeerBits to;
    Place input;
    Place output;
};

// A step only moves data, makes a partial result for a later step, or makes the final result.
enum ReducePhase : u8 { kMove, kMerge, kFinish };

// Chunks that wait in a channel's scratch memory for a later step. Each `unit` positions of each
// of the channel's chunks take the next entry.
struct ScratchRing {
    u16 unit;
    u16 entries;
};

// Which bytes of a chunk a step works on: piece `n` is the `n`th run of `bytes` in `start..end`.
struct Pieces {
    u32 start;
    u32 bytes;
    u32 end;
};

// What says which piece a step takes. With nothing, it takes the first.
enum PieceBy : u8 { kNothing, kRound, kLinkIndex };

// A step of a ring, a tree or a chain, with its links and buffers spelled out.
struct ScheduleStep {
    // A bit for each link: first the local ranks, then the schedule's remote links.
    u64 from;
    u64 to;
    Address input;
    Address output;
    // The step keeps within this range of the whole buffer. Only one with no link may start late.
    u64 first_byte;
    u64 total_bytes;
    Pieces pieces;
    ScratchRing input_ring;
    ScratchRing output_ring;
    // Which part the step works on. kPerPeer adds `spacing` for each step in the link's index.
    u16 position;
    u16 spacing;
    // It is due in the rounds of this range that are a multiple of `period`.
    u16 first_round;
    u16 end_round;
    u16 period;
    u16 stage;
    Shape shape;
    ReducePhase phase;
    Place input_place;
    Place output_place;
    PieceBy piece_by;
    // How many of the links come before this rank: in a reduction, or in the remote links' indices.
    u8 own_position;
    bool input_is_merged;  // The input is an earlier step's result, and so is already scaled.
    bool first_is_last;    // A reduction begins with its second source, and ends with the first.
};

// One direction of a remote link. It is all zeros if that direction is not in use.
struct RemoteEnd {
    Address control;
    Address slots;
    u32 slot_bytes;
    u16 rank;
    u16 sending;
};

// Each variant's steps follow this, and then a receiving and a sending end for each remote link.
// Channels take the variants in turn.
struct ScheduleHeader {
    Address order;       // For each variant, a u16 part number for each position. 0: no reordering.
    u64 merged_operand;  // The operand that goes with a partial result.
    Address scratch;
    u32 scratch_bytes;  // For each channel.
    u16 parts;
    u16 rotation;  // What each round adds to a step's position, modulo `parts`.
    u16 rounds;
    u16 last_stage;
    u8 interleave_shift;  // Log2 of how many of a channel's chunks go through the rounds together.
    u8 widening;          // The size of an accumulator, in elements.
    u8 variants;
    u8 step_count;
    u32 remote_links;
    // If not 0, the schedule has no steps and is an all-to-all by exec/rails.h. The two ends are
    // then for each of so many hosts.
    u16 rail_hosts;
    u16 own_host;
};

enum Protocol : u8 { kLl, kSimple };
enum Format : u8 { kInt8, kInt32, kInt64, kF16, kBf16, kF32, kF64, kE4m3, kE5m2 };
enum RedOp : u8 { kCopy, kSum, kProduct, kLeast };
// What CollectiveOp::operand holds: an accumulator's bits that all ranks share, this rank's own
// scalar, or that scalar's address.
enum Operand : u8 { kCommon, kOwnValue, kOwnPointer };

struct Reduction {
    Format format;
    RedOp op;
    Operand operand;
    u8 unused;
    // An integer sum is divided by this many ranks, negated for a signed type; 0 for none.
    short divisor;
};

// Whether a call may run directly on the ranks' own buffers.
enum Access : u8 {
    kStaged,        // It may not, so the ranks do not ask each other.
    kUnregistered,  // It might, but this rank's buffers are not registered.
    kRegistered,    // It will, if every other rank's buffers are registered too.
    kDirect,        // Marks the descriptor that then runs in place of the staged one.
};

// A rank's buffers, at the addresses that one peer has for them.
struct View {
    Address input;
    Address output;
};

// Part `p` begins at `p * stride`, and ends after `part_bytes` or at `total_bytes`. The channels
// take its chunks in turn.
struct CollectiveOp {
    Address input;
    Address output;
    u64 part_bytes;
    u64 stride;
    u64 total_bytes;
    u64 operand;
    u64 signature;
    u32 chunk_bytes;
    // 0 to run `steps`. Otherwise 1 plus an offset from the end of the task's list: that of a
    // ScheduleHeader, or with kRegistered that of the direct descriptor and a View for each rank.
    u32 appendix;
    Reduction reduction;
    Protocol protocol;
    u8 channels;
    u8 root;
    u8 step_count;
    TemplateStep steps[kMaxTemplateSteps];
    u8 lag;  // By how many chunks each stage of the Simple protocol trails the one before: 0 or 1.
    Access access;
    u8 unused[2];
};

// A send, a receive, or a local copy if the peer is the rank itself.
struct P2pOp {
    Address source;
    Address target;
    u64 bytes;
    u64 signature;
    u32 chunk_bytes;
    u16 port;  // Twice the peer, plus 1 for a send.
    u8 first_channel;
    u8 channels;
};

// What follows the first chunk of a long message with a remote rank. Its chunks take the link's
// channels in turn.
struct PooledOp {
    Address buffer;
    u64 bytes;
    u64 signature;
    // A control block for each channel, and then a block of ChunkRequests for each.
    Address control;
    u16 rank;
    u8 sending;
    bool is_registered;
    u32 unused;
};

// One slot of a pool. Of each operation in its range, it moves chunk `turn` and every `turns`th.
struct PoolSlot {
    Address address;
    u32 offset;  // In the pool.
    u32 first_op;
    u32 end_op;
    u16 turn;
    u16 turns;  // A power of two, as the number of channels is.
};

// A kernel asks the proxy to move a chunk by writing its length, with kAsked. The proxy writes 0
// once it has done so, or kDeclined if it cannot use the application's buffer.
struct ChunkRequest {
    u64 state;
    Address place;  // An offset in the pool, or with kInBuffer an address.
};
constexpr u64 kAsked = u64(1) << 32;
constexpr u64 kInBuffer = u64(1) << 33;
// The channel's next request is its first one, and not the one after this.
constexpr u64 kWraps = u64(1) << 34;
constexpr u64 kDeclined = u64(1) << 35;

// In a signature. A call that only copies counts bytes, and names its type only for messages.
constexpr u64 kCountsBytes = u64(7) << 53;
constexpr u64 kTypeBits = u64(15) << 56;

// The features that a kernel may be built with. Without kWithAnyRedOp, the only reductions are sums
// of fp32, bf16 and fp16.
constexpr u32 kWithLl = 1, kWithSimple = 2, kWithDirect = 4, kWithP2p = 8, kWithAnyRedOp = 16;
constexpr u32 kWithSchedule = 32, kWithRails = 64;
constexpr u32 kScheduleFeatures = kWithSchedule | kWithSimple;
// A registered call turns into a staged one if a peer has not registered.
constexpr u32 kDirectFeatures = kWithDirect | kWithSimple | kWithLl;

enum Traffic : u32 { kCollectives, kP2p };

// The sizes from which every offset in an inbox follows. `rank` and `ranks` count local ranks;
// the rest is the same in the whole communicator.
struct Geometry {
    u32 rank;
    u32 ranks;
    u32 channels;
    u32 ll_buffer_payload;  // The largest chunk of the LL protocol.
    u32 slot_bytes[2];      // By Traffic.
    // A power of two. Only that many channels have slots for sends and receives. Each link uses no
    // more channels for those, all in a row, and so can use the slots of `channel % p2p_channels`.
    u32 p2p_channels;
};

// One rank's collectives in a launch, or its sends and receives.
struct Task {
    Address device_comm;
    Geometry geometry;
    Traffic traffic;
    u32 offset;  // Bytes from the first task to this one's list of operations.
    u32 count;
    u32 blocks;
    u16 remote_ports;  // How many RemoteEnds follow a list of remote P2pOps: one for each port.
    u8 counts_launch;  // 1 in the first of a rank's tasks that has P2pOps.
    // It divides `blocks`. Above 1, every operation has a schedule with steps, and none is
    // kChained.
    u8 blocks_a_channel;
    // If not 0, the list holds PooledOps, and so many PoolSlots follow it.
    u32 pool_slots;
    u8 is_short_direct;  // 1 in ShortDirectArguments.
    // If not 0, the list only receives, and so many blocks stay if they must wait for the sender.
    u8 waiting_blocks;
    u8 unused[2];
    // Counts the rank's eager launches. In a graph it has all bits set.
    u64 launch;
};

struct WorkListArguments {
    Address spilled;
    u64 inline_words[kArgumentBytes / 8];
};

// A thread of exec/short_direct.h has so many packs in flight, shared out among the ranks.
constexpr u32 kShortLoads = 8;

// In the low bits of a view's input: the forms of exec/short_direct.h that its rank can run.
constexpr u32 kVoteOneStep = 1, kVoteTwoSteps = 2, kVoteBits = 15;

// What a rank does with the inputs that it takes: it adds them up, copies the root's, or puts them
// `part_bytes` apart in its output.
enum ShortWork : u8 { kAddUp, kCopyRoot, kCollect };

// In one step, a rank takes `bytes` at `source_at` in the inputs of the ranks `from`. In two steps,
// it takes its own part, of `part_bytes`, and then the parts that the ranks `parts_from` have made.
// Each channel takes one chunk, and all lengths are whole packs.
struct ShortDirectPlan {
    u32 bytes;
    u32 chunk_bytes;
    u32 part_bytes;
    u32 part_chunk_bytes;
    u32 source_at;
    ShortWork work;
    u8 from;
    u8 parts_from;
    u8 votes;
    bool is_in_place;  // Whether one step overwrites what peers read.
    // Whether parts go to the root through the slots of its FIFOs, for want of outputs.
    bool is_relayed;
    u8 unused[6];
};

// A work list of one registered collective, with more between the task and its list.
struct ShortDirectArguments {
    Address spilled;
    Task task;
    ShortDirectPlan plan;
    View views[kMaxShortRanks];
    CollectiveOp op;
};

// Which form of exec/one_shot.h runs a call that is launched alone.
enum Shortcut : u8 { kNoShortcut, kAllReduceShortcut, kPatternShortcut };

// A call of one round.
struct Pattern {
    Shortcut shortcut;
    // A bit for each rank. If both hold this rank, its data goes straight from input to output.
    u8 to;
    u8 from;
    u8 unused[5];
    // From one rank's part to the next.
    u64 input_stride;
    u64 output_stride;
};

// A launch of one task, with either one collective or a few sends and receives.
struct SingleArguments {
    Task task;
    Pattern pattern;
    CollectiveOp collective;
    P2pOp p2p_ops[kMaxShortOps];
};

struct ShortRemoteCall {
    // By Traffic; one that is not there has no operations. With sends and receives, each message
    // has a block. Otherwise one block has all, with the sends first.
    Task tasks[2];
    u64 signature;  // The collective's.
    u64 operand;
    Reduction reduction;
    u8 own_position;
    u8 sends;
    u64 count;
};

// A launch whose work is one trip to remote ranks. Each message is one chunk of whole, aligned
// packs.
struct ShortRemoteArguments {
    ShortRemoteCall call;
    // After the `count` messages comes what this rank copies for itself, if that has any bytes. A
    // reduction adds the messages that it receives to that.
    P2pOp messages[kMaxShortMessages + 1];
    RemoteEnd ends[kMaxShortMessages];
};

// For either kernel of exec/copy_engines.h.
struct CopyArguments {
    u64 signature;
    u64 place;
    // The second kernel puts so many `words` there, of the task and the list.
    Address spill;
    u32 words;
    bool is_end;
    bool waits;  // Whether the kernels wait at the gates, since the stream cannot.
    u16 unused;
    Address states[kMaxLinks];  // Each rank's CopyState.
    Task task;
    u64 list[64];
};

// A put with its signal, or a wait for signals. Its words lie in status pages: see
// src/health/signals.rs.
struct OneSidedOp {
    // For the proxy, these two are offsets in the windows. A source in window 0 is an address.
    Address source;
    Address target;
    u64 bytes;       // In a wait, the number of signals.
    Address signal;  // The count to raise or to wait for. For the proxy, where it says it is done.
    Address count;   // On the device: the signals that direct puts have sent, or waits have taken.
    Address mark;    // In a direct put's target: kWriting, and then kHasWritten.
    Address gone;    // Set once the peer has left. A wait for a direct peer has none.
    u32 source_window;
    u32 target_window;
    u32 slot;     // Which of the peer's signals for this rank.
    u32 signals;  // What a direct put adds to it.
    u16 rank;
    u16 peer;  // As in Port.
    u32 first_block;
};

constexpr u32 kMaxOneSidedOps = 32;
// In the signature of such an operation, above its `bytes`.
constexpr u64 kOneSided = u64(1) << 59, kByProxy = u64(1) << 58, kWaitsForSignals = u64(1) << 57;

constexpr u64 kHasWritten = 1, kWriting = 2;

// A chunk on its way between a window and the proxy's host memory.
struct ProxyCopy {
    Address source;
    Address target;
    u64 bytes;
};

// In the status page, between a rank's kernels and its proxy.
struct OneSidedPage {
    u64 posted;      // How many `requests` are new. The proxy sets it back to 0.
    u64 ended;       // The latest OneSidedArguments::number whose waits have ended.
    u64 is_serving;  // Whether a kernel looks at `copies_asked`.
    u64 is_copying;
    u64 copies_made;
    u64 unused[11];
    // The proxy writes these two.
    u64 copies_asked;
    ProxyCopy copy;
    u64 also_unused[12];
    OneSidedOp requests[kMaxOneSidedOps];
};

// On the device. The words of OneSidedOp::count follow it.
struct OneSidedState {
    u64 verdict;  // Block 0 tells the others whether they may write.
    u64 blocks_ended;
    u64 copy_lock;
    u64 copies_made;
    u64 seen_at[kMaxLinks];  // When each local rank was last seen not to have left.
};

struct OneSidedArguments {
    Address device_comm;
    Address state;
    Address status;
    Address page;
    Address left;  // Set once this rank has left.
    u64 number;    // Counts the eager launches that involve the proxy; 0 in others.
    // 0 on the host back end, which then never trusts an earlier look.
    u64 ticks_a_millisecond;
    Geometry geometry;
    u32 blocks;
    u32 piece_bytes;
    u16 serves;  // 1 to make the proxy's copies.
    u16 waits;
    // `ops` holds these two kinds, in this order, and then the waits.
    u32 direct_puts;
    u32 proxied_puts;
    OneSidedOp ops[kMaxOneSidedOps];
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
    u64 one;  // The number 1, as an accumulator's bits.
    Format format;
    u8 unused[3];
    u32 blocks;
};

// Where two ranks' probes leave each other a Line: a word that names the link, and then the
// attempt's number above a ProbeStage.
struct ProbeLink {
    Address inbox;
    Address outbox;
    u64 incoming_word;
    u64 outgoing_word;
    // In units of kSpinsPerCheck; 0 where the peer's probe cannot run at the same time.
    u32 patience;
    u32 attempt;
};

enum ProbeStage : u32 { kSilent, kHello, kAnswer, kLeaving };

// The stages are numbers, since a broken link may deliver anything.
struct ProbeResult {
    u64 word;
    u32 received;
    u32 sent;  // The last stage that was sent while the peer still polled.
};

struct ProbeArguments {
    Address results;
    u32 count;
    u32 unused;
    ProbeLink links[kMaxLinks];
};

struct EmptyArguments {
    u64 unused;
};

// A rank reads its inbox and writes its outbox, which is the peer's inbox.
struct Link {
    Address inbox;
    Address outbox;
    Address flush;  // A register to write between the data and the counter, or 0.
};

// What goes with each chunk.
struct Header {
    u64 signature;
    u64 operand;
    // The signature mixed with a stamp, whose upper bits count the channel's collectives and whose
    // lower bits count the FIFO's chunks.
    u64 seal;
};

// Each channel of a link has a control block for each kind of Traffic. These are offsets in one.
constexpr u32 kControlBytes = 256;
constexpr u32 kPostedAt = 0;
// A remote link's headers precede their chunks, and the chunks' lengths lie here instead.
constexpr u32 kHeadersAt = 16;
constexpr u32 kFreedAt = 128;
// Set once nothing more will cross a remote link.
constexpr u32 kBrokenAt = 136;
// Set by a local peer that has failed during a direct call. On a pooled link, this rank's kernel
// sets it when it has failed.
constexpr u32 kWithdrawnAt = 144;
// Set by the proxy while a pooled link's transport may touch the application's buffers.
constexpr u32 kExposedAt = 152;
// The latest Task::launch that has been enqueued and sends on this remote channel.
constexpr u32 kLatestLaunchAt = 160;
// A Line that the protocols leave alone: for the probe, or on a remote link for the proxy.
constexpr u32 kHostWordAt = 192;

constexpr u32 kRemoteHeaderBytes = 128;
constexpr u32 kLlBufferHeaderBytes = 128;

// The bindings are made for the host. These sizes must hold on every GPU target too.
static_assert(sizeof(CollectiveOp) == 96 && sizeof(P2pOp) == 40 && sizeof(Task) == 72);
static_assert(sizeof(PooledOp) == 40 && sizeof(PoolSlot) == 24 &&
              kMaxRequests * sizeof(ChunkRequest) == kControlBytes);
static_assert(sizeof(ScheduleStep) == 88 && sizeof(RemoteEnd) == 24 &&
              sizeof(ScheduleHeader) == 48);
static_assert((kControlBytes | kLlBufferHeaderBytes) % sizeof(Line) == 0);

}  // namespace ox
