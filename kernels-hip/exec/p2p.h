// Runs sends and receives. Each port of each channel is a queue, and the block never waits for one
// queue while another could move, so all those of a group advance together.
#pragma once

#include "prims/copy.h"
#include "prims/fifo.h"

namespace ox {

struct Queues {
    MovesOf<kMaxQueues> moves;
    // The next chunk: its operation, its offset in that, and its number in the FIFO.
    u32 op[kMaxQueues];
    u64 offset[kMaxQueues];
    u64 count[kMaxQueues];
    // Which of the pass's copies moves it, or kMaxQueues.
    u16 copy[kMaxQueues];
    // By the parity of the pass, so that one pair is cleared while the other is read.
    u32 copies[2];
    u32 unfinished[2];
};

// A task's operations are all local, with whole channels for each block, or all remote. Remote
// ports are numbered by the launch, and their queues are assigned to blocks one by one, as there
// may be thousands.
class P2p {
    static constexpr u64 kBytesPerReport = 16 << 20;

    Block& block;
    MovesOf<kMaxQueues>& moves;
    Queues& queues;
    // Sorted by port, and in the order of the calls within a port.
    const P2pOp* const list;
    const u32 length;
    const u32 remote_ports;
    const u32 index;
    const u32 blocks;
    const u64& launch;

public:
    OX_FN P2p(Block& block, Queues& queues, const Task& task, const P2pOp* list, u32 index,
              u32 blocks)
        : block(block),
          moves(queues.moves),
          queues(queues),
          list(list),
          length(task.count),
          remote_ports(task.remote_ports),
          index(index),
          blocks(blocks),
          launch(task.launch) {}

    OX_FN bool run() {
        const u32 channels = block.geometry.channels;
        const u32 total =
            remote_ports ? share_of(channels * remote_ports) : share_of(channels) * block.ports();
        const u32 id = block.thread.id();
        for (u32 queue = id; queue < total; queue += block.thread.count()) {
            queues.count[queue] = end_of(queue).stored_count();
            seek(queue, first_of(port_of(queue)));
        }
        if (id == 0) queues.copies[0] = queues.unfinished[0] = 0;
        block.thread.barrier();

        for (u32 pass = 0, idle = 0;; pass ^= 1) {
            for (u32 queue = id; queue < total; queue += block.thread.count())
                try_start(queue, pass, idle);
            if (!block.sync()) return false;
            if (!queues.unfinished[pass]) return true;
            const u32 copies = queues.copies[pass];
            if (id == 0) queues.copies[pass ^ 1] = queues.unfinished[pass ^ 1] = 0;
            idle = copies ? 0 : idle + 1;
            if (!copies) block.thread.pause(idle);
            u32 first = 0;
            do {
                const u32 end = remote_ports ? end_of_batch(moves, first, copies) : copies;
                copy_all(block.thread, moves, first, end - first, 1,
                         block.geometry.slot_bytes[kP2p]);
                block.thread.barrier();
                for (u32 queue = id; queue < total; queue += block.thread.count()) {
                    if (queues.copy[queue] - first < end - first) advance(queue);
                }
                first = end;
            } while (first < copies);
        }
    }

private:
    OX_FN u32 share_of(u32 items) const { return (items - index + blocks - 1) / blocks; }
    OX_FN u32 port_of(u32 queue) const {
        return remote_ports ? (index + queue * blocks) % remote_ports : queue % block.ports();
    }
    OX_FN u32 channel_of(u32 queue) const {
        return remote_ports ? (index + queue * blocks) / remote_ports
                            : index + queue / block.ports() * blocks;
    }
    OX_FN bool is_local(u32 queue) const {
        return !remote_ports && peer_of(port_of(queue)) == block.geometry.rank;
    }
    OX_FN FifoEnd end_of(u32 queue) const {
        const u32 port = port_of(queue);
        const u64 count = queues.count[queue];
        if (!remote_ports) return FifoEnd(block, kP2p, channel_of(queue), port, count);
        const RemoteEnd& remote = ((const RemoteEnd*)(list + length))[port];
        return FifoEnd(block, kP2p, channel_of(queue), remote, count);
    }

    OX_FN u32 first_of(u32 port) const {
        u32 low = 0;
        for (u32 high = length; low < high;) {
            const u32 middle = low + (high - low) / 2;
            if (list[middle].port < port) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        return low;
    }

    // Moves the queue to the first operation from `next` on that uses its channel.
    OX_FN void seek(u32 queue, u32 next) {
        const u32 channels = block.geometry.channels;
        for (; next < length && list[next].port == port_of(queue); ++next) {
            const u32 turn = (channel_of(queue) + channels - list[next].first_channel) % channels;
            if (turn >= list[next].channels) continue;
            queues.op[queue] = next;
            queues.offset[queue] = u64(turn) * list[next].chunk_bytes;
            return;
        }
        queues.op[queue] = length;
    }

    // A queue at `length` has no chunk left, and past it has nothing to wait for either.
    OX_FN void drain(u32 queue, u32 pass, u32 idle) {
        const FifoEnd end = end_of(queue).draining(launch);
        if (!remote_ports || !end.sending || end.looks_ready()) {
            ++queues.op[queue];
            return;
        }
        queues.unfinished[pass] = 1;
        if (is_time_to_check(idle))
            end.may_still_come(list[first_of(port_of(queue) + 1) - 1].signature);
    }

    OX_FN static bool is_time_to_check(u32 idle) { return (idle + 1) % kSpinsPerCheck == 0; }

    // Adds the queue's next chunk to this pass, if its slot is ready.
    OX_FN void try_start(u32 queue, u32 pass, u32 idle) {
        queues.copy[queue] = kMaxQueues;
        if (queues.op[queue] == length) drain(queue, pass, idle);
        if (queues.op[queue] >= length) return;
        queues.unfinished[pass] = 1;
        const P2pOp op = list[queues.op[queue]];
        const u64 offset = queues.offset[queue];
        Address source = op.source + offset;
        Address output = op.target + offset;
        Address slot = 0;
        const u32 bytes = u32(least<u64>(op.chunk_bytes, op.bytes - offset));
        if (!is_local(queue)) {
            const FifoEnd end = end_of(queue);
            if (idle && !end.looks_ready()) {
                if (is_time_to_check(idle)) end.may_still_come(op.signature);
                return;
            }
            FifoEnd::Label label = {op.signature, 0, bytes, 0, false};
            if (!end.try_claim(label)) return;
            if (end.sending) {
                slot = end.slot();
                output = 0;
            } else {
                source = end.slot();
            }
        }
        const u32 copy = block.thread.fetch_increment(queues.copies[pass]);
        moves.sources[copy] = source;
        moves.slots[copy] = slot;
        moves.outputs[copy] = output;
        moves.bytes[copy] = bytes;
        queues.copy[queue] = copy;
    }

    OX_FN void advance(u32 queue) {
        if (!is_local(queue)) {
            end_of(queue).post();
            ++queues.count[queue];
            end_of(queue).store_count();
        }
        const P2pOp& op = list[queues.op[queue]];
        const u64 before = queues.offset[queue];
        queues.offset[queue] += u64(op.channels) * op.chunk_bytes;
        if (!OX_LIKELY((before ^ queues.offset[queue]) < kBytesPerReport))
            block.report_progress(kP2p, index % kMaxChannels, before);
        if (queues.offset[queue] >= op.bytes) seek(queue, queues.op[queue] + 1);
    }
};

}  // namespace ox
