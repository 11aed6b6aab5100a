// Counts a rank's calls, times them, and tells the host.
//
// A kernel does not end before its stores to host memory have landed. So all of those are made when
// a call begins, and a short call leaves its end in device memory, for the next call to pass on.
#pragma once

#include "prims/access.h"
#include "rank_state.h"

namespace ox {

#define OX_FIELD(base, Type, field) ((base) + __builtin_offsetof(Type, field))

// The count times the size of the type. A call that only copies counts bytes already.
OX_FN u64 bytes_of_call(u64 signature) {
    // Two bits for each type, in the order of the C ABI: log2 of its size.
    constexpr u32 kSizes = 0b00'00'01'11'10'01'11'11'10'10'00'00;
    const bool only_copies = (signature & kCountsBytes) == kCountsBytes;
    const u32 shift = only_copies ? 0 : kSizes >> 2 * ((signature & kTypeBits) >> 56) & 3;
    return signature % (u64(1) << 39) << shift;
}

// One thread of a block uses this, except for `note_wait`.
class CallLog {
    const Thread& thread;
    const Address device_comm;

public:
    OX_FN CallLog(const Thread& thread, Address device_comm)
        : thread(thread), device_comm(device_comm) {}

    // When a block that starts now will have run long enough to tell the host of its end. It is 0
    // if every launch must.
    OX_FN u64 report_time() const {
        const u64 time = thread.now() + kLongCallTicks;
        return load<u64>(OX_FIELD(device_comm, DeviceComm, reports_ends)) ? 0 : time;
    }

    // Returns the collective's number.
    OX_FN u64 begin_collective(u64 signature) const {
        return begin(kCollectives, signature, signature >> 60, {1, bytes_of_call(signature)});
    }

    // For the first block of a task of sends and receives.
    OX_FN void begin_p2p(const Task& task, const P2pOp* list) const {
        Line added = {};
        u64 summary = kP2pLaunch;
        OX_NO_UNROLL
        for (const P2pOp* op = list; op < list + task.count; ++op) {
            // It is part of a collective, which is counted as such.
            if (op->signature >> 60) continue;
            // A long remote message has only its first chunk here, but its size as the signature.
            added = {added.low + 1, added.high + op->signature};
            summary |= (op->source ? kHasSends : 0) | (op->target ? kHasReceives : 0);
        }
        const u32 kind = task.remote_ports ? kRemoteP2pTotals : kLocalP2pTotals;
        begin(kP2p, summary | added.high << kP2pBytesShift, kind, added, task.counts_launch);
    }

    // For each of the `blocks` of a task, as it ends. Only the first and those that have run a
    // while count: one with no work may end before the first has begun.
    OX_FN void end(const Task& task, u32 blocks, bool is_first, u64 report_time) const {
        const u64 now = thread.now();
        const Address ended = OX_FIELD(device_comm, DeviceComm, ended) + 8 * task.traffic;
        if (OX_LIKELY(now < report_time)) {
            const bool has_worked = now + kLongCallTicks * 31 / 32 >= report_time;
            if (is_first || has_worked) thread.store_relaxed(ended, now);
            return;
        }
        const u32 which = task.pool_slots ? 3 : task.remote_ports ? 2 : task.traffic;
        const Address counter = OX_FIELD(device_comm, DeviceComm, blocks_ended) + 8 * which;
        if (!report_time && !thread.is_last_to_count(counter, blocks)) return;
        thread.store_relaxed(ended, now);
        thread.store_relaxed(OX_FIELD(status(), Status, ended) + 8 * task.traffic, now);
    }

    // The same for a launch of one small collective, in as few instructions as can be.
    OX_FN void end_single(u64 report_time) const {
        const u64 now = thread.now();
        thread.store_relaxed(OX_FIELD(device_comm, DeviceComm, ended), now);
        if (!OX_LIKELY(now < report_time))
            thread.store_relaxed(OX_FIELD(status(), Status, ended), now);
    }

    // The latest call is waiting for this peer.
    OX_FN void note_wait(Address page, Traffic traffic, u32 peer) const {
        const u32 index = index_of(traffic, u32(thread.load_relaxed(counter_of(traffic))));
        thread.store_relaxed(OX_FIELD(page, Status, waited) + 8 * index, thread.now() << 16 | peer);
    }

private:
    OX_FN Address status() const { return load<u64>(OX_FIELD(device_comm, DeviceComm, status)); }

    OX_FN Address counter_of(Traffic traffic) const {
        return traffic == kP2p ? OX_FIELD(device_comm, DeviceComm, p2p_begun)
                               : OX_FIELD(device_comm, DeviceComm, collectives_begun);
    }

    OX_FN static u32 index_of(Traffic traffic, u32 number) {
        return traffic * kRecentCalls + number % kRecentCalls;
    }

    // All loads come first, so that they are in flight together.
    OX_FN u64 begin(Traffic traffic, u64 signature, u32 kind, Line added,
                    bool is_numbered = true) const {
        const Address page = status();
        const Address sums = OX_FIELD(device_comm, DeviceComm, totals) + sizeof(Line) * kind;
        const Line totals = {load<u64>(sums) + added.low, load<u64>(sums + 8) + added.high};
        u64 number = 0;
        if (is_numbered) {
            number = load<u64>(counter_of(traffic)) + 1;
            const u64 ended = load<u64>(OX_FIELD(device_comm, DeviceComm, ended) + 8 * traffic);
            const u64 now = thread.now();
            store<u64>(counter_of(traffic), number);
            const Address entry =
                OX_FIELD(page, Status, recent) + sizeof(CallEntry) * index_of(traffic, u32(number));
            thread.store_line(OX_FIELD(entry, CallEntry, times), {now, ended});
            thread.store_line(entry, {signature, signature ^ number ^ now});
            thread.store_relaxed(OX_FIELD(page, Status, begun) + 8 * traffic, number);
        }
        thread.store_line(OX_FIELD(page, Status, totals) + sizeof(Line) * kind, totals);
        store<u64>(sums, totals.low);
        store<u64>(sums + 8, totals.high);
        return number;
    }
};

}  // namespace ox
