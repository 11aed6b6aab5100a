// What every protocol needs of a block: where its links are, how to wait, and how to give up.
#pragma once

#include "prims/call_log.h"

namespace ox {

// Sets of ranks or links, as bits.
OX_FN bool has(u64 ranks, u32 rank) { return ranks >> rank & 1; }
OX_FN u32 count_of(u64 ranks) { return __builtin_popcountll(ranks); }
OX_FN u32 position_in(u64 ranks, u32 rank) { return count_of(ranks & ((u64(1) << rank) - 1)); }

// A port is one direction of one peer.
OX_FN u32 peer_of(u32 port) { return port / 2; }
OX_FN bool is_sending(u32 port) { return port % 2; }

// For two signatures that are not equal.
OX_FN bool differ_in_type_alone(u64 ours, u64 theirs) {
    return (ours & kCountsBytes) == kCountsBytes && ((ours ^ theirs) & ~kTypeBits) == 0;
}

// Which thread tells the host of a small call, counted from the last. Its wave then waits for host
// memory, so src/algo/shortcut.rs adds one for it between those of the data and of the headers,
// unless the data fills the largest block.
OX_FN u32 bookkeeper_from_end(u32 threads, u32 wave) { return least(threads - 1, wave); }

// What a thread waits for, in the form that the watchdog reads.
struct Awaited {
    u64 word;
    u64 signature;
    Traffic traffic;
    // Where the proxy tells that nothing more will cross a remote link; 0 for a local one.
    Address broken;

    static constexpr u64 kPooled = 1 << 18;
    static_assert(kMaxChannels <= 256);
    OX_FN static u64 word_for(u32 peer, bool sending, u32 channel, u64 position) {
        return position << 32 | channel << 24 | 1u << 17 | u32(sending) << 16 | peer;
    }
    OX_FN u32 peer() const { return u16(word); }
};

// Shared memory that every protocol uses.
struct BlockShared {
    Link links[kMaxLinks];
    // Each rank's operand, from its header.
    u64 operands[kMaxLinks];
    // By the parity of the barrier that will report it, so that all threads see it at the same one.
    u32 halted[2];
    // From CallLog. Only the thread that times the block uses it.
    u64 report_time;
};

struct Block {
    Thread thread;
    BlockShared& common;
    const Address& device_comm;
    const Geometry& geometry;
    u32 parity = 0;

    OX_FN Link load_link(u32 peer) const {
        const Address link = OX_FIELD(device_comm, DeviceComm, links) + peer * sizeof(Link);
        return {load<u64>(link), load<u64>(link + 8), kFlushesPorts ? load<u64>(link + 16) : 0};
    }

    // The same, in flight together with the loads beside it.
    OX_FN Link load_link_early(u32 peer) const {
        const Address link = OX_FIELD(device_comm, DeviceComm, links) + peer * sizeof(Link);
        return {thread.load_early(link), thread.load_early(link + 8),
                kFlushesPorts ? load<u64>(link + 16) : 0};
    }

    // Returns false if the rank has failed or was stopped before.
    OX_FN bool start() {
        for (u32 peer = thread.id(); peer < geometry.ranks; peer += thread.count()) {
            common.links[peer] = load_link(peer);
        }
        if (thread.id() == last_thread()) {
            common.halted[0] = u32(thread.load_relaxed(OX_FIELD(device_comm, DeviceComm, halted)));
            common.halted[1] = 0;
        }
        return sync();
    }

    // A barrier that returns false, to every thread, once any of them has given up.
    OX_FN bool sync() {
        thread.barrier();
        const bool halted = common.halted[parity];
        parity ^= 1;
        return !halted;
    }

    // Brings a descriptor into shared memory, by the next barrier.
    OX_FN void copy_in(CollectiveOp& to, const CollectiveOp& from) const {
        for (u32 word = thread.id(); word < sizeof to / 8; word += thread.count())
            ((u64*)&to)[word] = ((const u64*)&from)[word];
    }

    // Counts a collective on the channel, and tells the host of it. One thread calls this.
    OX_FN u64 begin_collective(u32 channel, u64 signature) const {
        if (channel == 0) return calls().begin_collective(signature);
        const u64 number = collectives_begun(channel) + 1;
        store<u64>(OX_FIELD(device_comm, DeviceComm, collectives_begun) + 8 * channel, number);
        return number;
    }

    OX_FN u64 collectives_begun(u32 channel) const {
        return load<u64>(OX_FIELD(device_comm, DeviceComm, collectives_begun) + 8 * channel);
    }

    // Counts and times a collective in a launch of one small call.
    OX_FN void begin_single(u32 channel, u64 signature) const {
        if (OX_LIKELY(!keeps_books(channel))) return;
        const u64 report_time = calls().report_time();
        begin_collective(0, signature);
        common.report_time = report_time;
    }
    OX_FN void end_single(u32 channel, u32 id) const {
        if ((channel | id) == 0) calls().end_single(common.report_time);
    }

    // In any other launch, one thread of each block calls these two. `index` counts the task's
    // blocks, and `p2p_ops` is null in a kernel that has none.
    OX_FN void begin_task(const Task& task, u32 index, const P2pOp* p2p_ops) const {
        const u64 report_time = calls().report_time();
        if (p2p_ops && index == 0 && (task.counts_launch || task.remote_ports))
            calls().begin_p2p(task, p2p_ops);
        common.report_time = report_time;
    }
    OX_FN void end_task(const Task& task, u32 blocks, bool is_first) const {
        // What remains are the copies that a group's sends go from.
        if (task.traffic == kCollectives || task.counts_launch || task.remote_ports ||
            task.pool_slots)
            calls().end(task, blocks, is_first, common.report_time);
    }

    OX_FN void count_direct_calls(i64 calls) const {
        const Address counter = OX_FIELD(device_comm, DeviceComm, direct_calls);
        const Address report = OX_FIELD(status(), Status, direct_calls);
        const u64 number = load<u64>(counter) + calls;
        store<u64>(counter, number);
        thread.store_relaxed(report, number);
    }

    // Shows the watchdog that a long call makes progress. `position` rises along the channel.
    OX_FN void report_progress(Traffic traffic, u32 channel, u64 position) const {
        const Address word = OX_FIELD(status(), Status, progress) + 8 * traffic;
        thread.store_relaxed(word, position * kMaxChannels + channel);
    }

    // Keeps the stream from running on with partial data.
    OX_FN void hold() const {
        if (thread.id() != 0) return;
        if (thread.load_relaxed(OX_FIELD(device_comm, DeviceComm, halted)) == kSuspended) {
            thread.store_release(OX_FIELD(status(), Status, fault), kSuspended);
        }
        if (!kHoldsOnFailure) return;
        while (!thread.load_relaxed(OX_FIELD(status(), Status, stop))) thread.sleep();
    }

    // Counted from the last thread, so that bookkeeping and the first data fall to different waves.
    OX_FN u32 last_thread() const { return thread.count() - 1; }
    OX_FN u32 reverse_id() const { return last_thread() - thread.id(); }
    // Whether this thread sends and receives any peer's header.
    OX_FN bool handles_header() const { return reverse_id() < geometry.ranks; }
    OX_FN u32 id_from_middle() const {
        const u32 id = thread.id() + thread.count() / 2;
        return id < thread.count() ? id : id - thread.count();
    }
    OX_FN bool is_middle_thread() const { return thread.id() == last_thread() / 2; }

    OX_FN u32 ports() const { return 2 * geometry.ranks; }
    OX_FN u32 ll_buffer_bytes() const {
        return kLlBufferHeaderBytes + 4 * geometry.ll_buffer_payload;
    }

    // A channel of an inbox: two control blocks, two LL buffers, and the slots of one FIFO or two.
    OX_FN u32 channel_at(u32 channel) const {
        return channel * slots_at(kP2p) + least(channel, geometry.p2p_channels) * fifo_bytes(kP2p);
    }
    // From the start of an inbox.
    OX_FN u32 fifo_at(Traffic traffic, u32 channel) const {
        const u32 owner = traffic == kP2p ? channel & (geometry.p2p_channels - 1) : channel;
        return channel_at(owner) + slots_at(traffic);
    }
    OX_FN u32 ll_buffer_at(u32 half) const { return 2 * kControlBytes + half * ll_buffer_bytes(); }
    OX_FN u32 slots_at(Traffic traffic) const {
        return ll_buffer_at(2) + (traffic == kP2p ? fifo_bytes(kCollectives) : 0);
    }
    OX_FN u32 fifo_bytes(Traffic traffic) const { return kSlots * geometry.slot_bytes[traffic]; }

    // A channel's counters: its LL buffer sequence, then the chunks moved through each port.
    OX_FN Address sequence_at(u32 channel) const {
        return device_comm + sizeof(DeviceComm) + 8 * channel * (1 + 2 * ports());
    }
    OX_FN Address counter_at(u32 channel, Traffic traffic, u32 port) const {
        return sequence_at(channel) + 8 * (1 + traffic * ports() + port);
    }

    // Only the rank's first fault is recorded.
    OX_FN void fail(FaultKind kind, u32 peer, u64 ours, u64 theirs) const {
        if (halt()) return;
        const Address page = status();
        thread.store_relaxed(OX_FIELD(page, Status, fault_peer), peer);
        thread.store_relaxed(OX_FIELD(page, Status, our_signature), ours);
        thread.store_relaxed(OX_FIELD(page, Status, their_signature), theirs);
        thread.store_release(OX_FIELD(page, Status, fault), kind);
    }

    // Whether the rank has failed or been stopped. If so, the next sync() tells the whole block.
    OX_FN bool must_stop() const {
        const bool must = thread.load_relaxed(OX_FIELD(device_comm, DeviceComm, halted)) ||
                          thread.load_relaxed(OX_FIELD(status(), Status, stop));
        if (must) halt();
        return must;
    }

    // For a wait that has lasted a while. Returns false if it should end in failure.
    template <class Ready>
    OX_FN bool may_still_come(const Awaited& awaited, Ready ready) const {
        if (must_stop()) return false;
        const Address page = status();
        const bool gone =
            awaited.broken
                ? thread.load_relaxed(awaited.broken)
                : thread.load_relaxed(OX_FIELD(page, Status, gone)) >> awaited.peer() & 1;
        if (!gone) {
            thread.store_line(OX_FIELD(page, Status, waits) + awaited.traffic * sizeof(Line),
                              {awaited.word, awaited.signature});
            calls().note_wait(page, awaited.traffic, awaited.peer());
            return true;
        }
        // The peer may have delivered just before it left.
        thread.fence();
        if (ready()) return true;
        fail(kPeerGone, awaited.peer(), awaited.signature, 0);
        return false;
    }

private:
    OX_FN Address status() const { return load<u64>(OX_FIELD(device_comm, DeviceComm, status)); }

    OX_FN CallLog calls() const { return {thread, device_comm}; }

    OX_FN bool keeps_books(u32 channel) const {
        return channel == 0 && reverse_id() == bookkeeper_from_end(thread.count(), kWave);
    }

    // Also stops the rank's later launches, whose counters would be wrong. True if one had already.
    OX_FN bool halt() const {
        common.halted[parity] = 1;
        return thread.exchange_local(OX_FIELD(device_comm, DeviceComm, halted), 1);
    }
};

}  // namespace ox
