// The real kernels for two ranks, with their accesses to memory handed to the model.
#include "base.h"

extern "C" {
ox::u64 model_load(const void* at, int order);
void model_store(void* at, ox::u64 value, int order);
void model_add(void* at, ox::u64 value, int order);
void model_fence();
void model_fence_launches();
void model_touch(const void* at, ox::u64 bytes, bool writes);
}

static void model_copy(void* to, const void* from, ox::u64 bytes) {
    model_touch(from, bytes, false);
    model_touch(to, bytes, true);
    __builtin_memcpy(to, from, bytes);
}

// It compiles in a moment with nothing inlined.
#define always_inline unused

#define __atomic_load_n model_load
#define __atomic_store_n model_store
#define __atomic_fetch_add model_add
#define __atomic_thread_fence(order) model_fence()
#define __builtin_memcpy model_copy
#include "platform_cpu.h"
#undef __builtin_memcpy

#include "prims/access.h"

namespace ox {
template <>
u64 load<u64>(Address at) {
    u64 value;
    model_copy(&value, (const void*)at, sizeof value);
    return value;
}
template <>
void store<u64>(Address at, u64 value) {
    model_copy((void*)at, &value, sizeof value);
}
}  // namespace ox

#include "abi.h"

// With four, there are too many schedules before a slot is used again.
#define kSlots 2u

// Each barrier tells the model which function it is in.
#define barrier() hooks.barrier((void*)__PRETTY_FUNCTION__)
// It is empty on the CPU, whose lines are ordered.
#define fence_launches() id() ? model_fence_launches() : model_fence_launches()
#include "exec/kernels.h"
#undef barrier

using namespace ox;

// A slot is just over one thread's tile, so that two waves share each copy.
constexpr u32 kSlotBytes = Tile<kCopyPacks>::kBytes + sizeof(Pack);
constexpr Geometry kGeometry = {0, 2, 1, 8, {kSlotBytes, kSlotBytes}, 1};
constexpr u64 kSignature = 0x5157;

struct DirectCall {
    CollectiveOp direct;
    View views[2];
};

struct Rank {
    DeviceComm device_comm;
    u64 counters[9];
    Status status;
    WorkListShared shared[2];  // By block.
    Task task;
    union {
        CollectiveOp collectives[4];
        struct {
            P2pOp transfer;
            RemoteEnd remote;
        } queue;
    };
    DirectCall direct_calls[4];
    ScheduleHeader schedule;
    ScheduleStep step;
};

// As in kernels.rs.
struct Layout {
    u64 rank_bytes, slots, slot_bytes, control_bytes, posted, freed, withdrawn;
    u64 ll_buffers[2], ll_buffer_header_bytes, slots_at, inbox_bytes, arrivals_a_meeting;
};

// A launch of the short p2p kernel for each chunk of the rank's transfer.
static void launch_each_chunk(Thread thread, Rank& rank) {
    const P2pOp& whole = rank.queue.transfer;
    for (u64 at = 0; at < whole.bytes; at += kSlotBytes) {
        SingleArguments arguments = {rank.task, {}, {}, {whole}};
        P2pOp& chunk = arguments.p2p_ops[0];
        chunk.source = chunk.target = whole.source + at;
        chunk.bytes = kSlotBytes;
        run(kWithP2p, thread, rank.shared[0].common, arguments, 0);
        thread.hooks.barrier((void*)__PRETTY_FUNCTION__);
    }
}

extern "C" {

Layout model_layout() {
    BlockShared common;
    const Block block{{}, common, 0, kGeometry};
    return {sizeof(Rank),
            kSlots,
            kSlotBytes,
            kControlBytes,
            kPostedAt,
            kFreedAt,
            kWithdrawnAt,
            {block.ll_buffer_at(0), block.ll_buffer_at(1)},
            kLlBufferHeaderBytes,
            block.slots_at(kCollectives),
            block.channel_at(1),
            kMaxChannelBlocks};
}

// `rank` is zeroed memory.
void model_link(Rank* rank, u32 number, Address inbox, Address outbox, u64 first_sequence) {
    rank->device_comm.status = Address(&rank->status);
    rank->device_comm.links[1 - number] = {inbox, outbox, 0};
    for (u64& counter : rank->counters) counter = first_sequence;
    rank->task = {.device_comm = Address(&rank->device_comm),
                  .geometry = kGeometry,
                  .traffic = kCollectives,
                  .offset = sizeof(Task),
                  .blocks = 1,
                  .blocks_a_channel = 1,
                  .launch = ~u64(0)};
    rank->task.geometry.rank = number;
}

void model_broadcast(Rank* rank, bool ll, u32 root, Address buffer, u64 bytes) {
    CollectiveOp& op = rank->collectives[rank->task.count++];
    op.input = op.output = buffer;
    op.part_bytes = op.total_bytes = bytes;
    op.signature = kSignature;
    op.chunk_bytes = ll ? kGeometry.ll_buffer_payload : kSlotBytes;
    op.protocol = ll ? kLl : kSimple;
    op.channels = op.step_count = 1;
    op.root = root;
    op.steps[0] = root == rank->task.geometry.rank
                      ? TemplateStep{kFused, 0, 0, kNonRoots, kFlat, kFlat}
                      : TemplateStep{kFused, 1, kRoot, 0, kNowhere, kFlat};
}

// Lets the latest broadcast be direct, as src/algo/direct.rs would among more ranks. The root takes
// its peer's part back, so that each rank both writes what the other has read, and the reverse.
void model_ask(Rank* rank, bool is_registered) {
    CollectiveOp& op = rank->collectives[rank->task.count - 1];
    op.access = is_registered ? kRegistered : kUnregistered;
    DirectCall& call = rank->direct_calls[rank->task.count - 1];
    call.direct = op;
    call.direct.access = kDirect;
    call.direct.part_bytes = call.direct.stride = op.total_bytes / 2;
    call.direct.step_count = 2;
    call.direct.steps[0] = {kFused, 0, kRoot, 0, kPart, kPart};
    call.direct.steps[1] = {kPerPeer, 1, kRoot | kNonRoots, 0, kPart, kPart};
    const bool is_root = op.root == rank->task.geometry.rank;
    for (View& view : call.views) view = {is_root ? op.input : 0, op.output};
}

// After the last call, since a direct descriptor's place counts from the end of the list.
void model_place_direct_calls(Rank* rank) {
    const u8* end = (const u8*)(rank->collectives + rank->task.count);
    for (u32 call = 0; call < rank->task.count; ++call) {
        CollectiveOp& op = rank->collectives[call];
        if (op.access == kRegistered)
            op.appendix = 1 + ((const u8*)&rank->direct_calls[call] - end);
    }
}

// Turns the rank's only broadcast into a schedule, whose channel has so many blocks. Returns where
// they count their arrivals.
Address model_share(Rank* rank, u32 blocks) {
    CollectiveOp& op = rank->collectives[0];
    rank->schedule = template_header(op);
    rank->step = expand(op.steps[0], op, rank->task.geometry);
    op.step_count = 0;
    op.appendix = 1 + ((const u8*)&rank->schedule - (const u8*)(&op + 1));
    rank->task.blocks = rank->task.blocks_a_channel = blocks;
    return Address(rank->device_comm.arrivals);
}

// How many calls have run with no staging.
u64 model_direct_calls(const Rank* rank) { return rank->status.direct_calls; }

// A remote transfer uses the rank's own inbox as the memory that it shares with its proxy.
void model_transfer(Rank* rank, bool remote, bool sending, Address buffer, u64 bytes) {
    const u16 peer = 1 - rank->task.geometry.rank;
    const Address inbox = rank->device_comm.links[peer].inbox;
    const u16 port = remote ? 0 : 2 * peer + sending;
    rank->queue.transfer = {buffer, buffer, bytes, kSignature, kSlotBytes, port, 0, 1};
    rank->queue.remote = {inbox, inbox + model_layout().slots_at, kSlotBytes, peer, sending};
    rank->task.traffic = kP2p;
    rank->task.count = 1;
    rank->task.remote_ports = remote;
}

// One thread of the rank's launch. Returns the rank's fault, or 0.
u64 model_run(Rank* rank, u32 block, u32 id, u32 count, bool lone, void (*pause)(void*, u32),
              void (*barrier)(void*)) {
    const Thread thread = {{id, count, nullptr, pause, barrier, nullptr}};
    WorkListArguments arguments;
    arguments.spilled = Address(&rank->task);
    lone ? launch_each_chunk(thread, *rank)
         : run(~0u, thread, rank->shared[block], arguments, block);
    return rank->status.fault;
}
}
