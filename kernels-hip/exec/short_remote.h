// A shortcut for a small call that takes one trip to remote ranks. It sends exactly what
// exec/simple.h or exec/p2p.h would, so ranks need not agree on which runs.
//
// Its time is that of a chain of reads from host memory, so all that can be read at once is.
#pragma once

#include "prims/fifo.h"
#include "prims/red_op.h"

namespace ox {

struct ShortRemoteShared {
    BlockShared common;
    // By message.
    Address slots[kMaxShortMessages];
    u64 counts[kMaxShortMessages];
    bool has_slot[kMaxShortMessages];
    bool is_followed[kMaxShortMessages];
    u32 call;
};

struct ShortRemote {
    Block& block;
    ShortRemoteShared& shared;
    const ShortRemoteArguments& arguments;
    Traffic traffic;
    // The block sends the messages from `first` to `middle`, and receives those from there to
    // `end`.
    u32 first;
    u32 middle;
    u32 end;
    bool has_own;

    OX_FN bool run() const {
        for (u32 at = first; kPrefetches && at < middle; ++at) fetch(arguments.messages[at]);
        if (kPrefetches && has_own) fetch(arguments.messages[end]);
        if (block.thread.id() == 0 &&
            block.thread.load_relaxed(OX_FIELD(block.device_comm, DeviceComm, halted)))
            block.common.halted[0] = 1;
        each(first, end, [&](u32 at) OX_LAMBDA {
            const bool is_followed = fifo(at, 0).is_followed(launch());
            const u64 count = fifo(at, 0).stored_count();
            shared.has_slot[at] = fifo(at, count).acquire(arguments.messages[at].signature);
            shared.slots[at] = fifo(at, count).slot();
            shared.counts[at] = count;
            shared.is_followed[at] = is_followed;
            return true;
        });
        if (!block.sync()) return false;
        claim(first, middle);
        if (!block.sync()) return false;
        copy(first, middle);
        block.thread.barrier();
        post(first, middle);
        claim(middle, end);
        if (!block.sync()) return false;
        if (arguments.call.reduction.op == kSum && middle < end) {
            add_up();
        } else {
            copy(middle, end + has_own);
        }
        block.thread.barrier();
        post(middle, end);
        each(first, middle, [&](u32 at) OX_LAMBDA {
            return shared.is_followed[at] || fifo(at, shared.counts[at] + 1)
                                                 .drain(arguments.messages[at].signature, launch());
        });
        return block.sync();
    }

private:
    using RowTile = Tile<2>;
    static constexpr u32 kSources = 8;

    OX_FN const u64& launch() const { return arguments.call.tasks[traffic].launch; }
    OX_FN FifoEnd fifo(u32 at, u64 count) const {
        return FifoEnd(block, traffic, 0, arguments.ends[at], count);
    }

    // `work` returns false to stop.
    template <class Work>
    OX_FN void each(u32 from, u32 to, Work work) const {
        for (u32 at = first + block.reverse_id(); at < to; at += block.thread.count()) {
            if (at >= from && !work(at)) return;
        }
    }

    OX_FN void fetch(const P2pOp& op) const {
        if (128 * block.thread.id() < op.bytes) prefetch(op.source + 128 * block.thread.id());
    }

    OX_FN void claim(u32 from, u32 to) const {
        each(from, to, [&](u32 at) OX_LAMBDA {
            const P2pOp& op = arguments.messages[at];
            const FifoEnd end = fifo(at, shared.counts[at]);
            FifoEnd::Label label = {op.signature, shared.call, u32(op.bytes),
                                    arguments.call.operand, false};
            if (!end.sending || !shared.has_slot[at]) return end.claim(label);
            end.send_label(label);
            return true;
        });
    }

    OX_FN void post(u32 from, u32 to) const {
        each(from, to, [&](u32 at) OX_LAMBDA {
            fifo(at, shared.counts[at]).post();
            return true;
        });
    }

    // The one after the block's last message is the rank's own. All that a block has are of one
    // length.
    OX_FN void copy(u32 from, u32 to) const {
        const u32 bytes = u32(arguments.messages[first].bytes);
        const u32 rows = (bytes + RowTile::kBytes - 1) / RowTile::kBytes;
        for (u32 item = block.thread.id() / kWave; item < (to - from) * rows;
             item += block.thread.count() / kWave) {
            const u32 at = from + item / rows;
            const P2pOp& op = arguments.messages[at];
            const RowTile tile(item % rows, block.thread.id(), bytes);
            u32 words[RowTile::kWords];
            tile.load_rounded(op.source ? op.source : shared.slots[at], words);
            tile.store_rounded(op.target ? op.target : shared.slots[at], words);
        }
    }

    OX_FN void add_up() const {
        const P2pOp& own = arguments.messages[end];
        const u32 sources = end - middle + 1;
        for (u32 byte = sizeof(Pack) * block.thread.id(); byte < own.bytes;
             byte += sizeof(Pack) * block.thread.count()) {
            Partial<4> sum = {};
            OX_NO_UNROLL
            for (u32 done = 0; done < sources; done += kSources) {
                Batch<4, kSources> batch = {
                    {}, {}, least(kSources, sources - done), done == 0, done + kSources >= sources};
                for_each<kSources>([&](u32 i) OX_LAMBDA {
                    if (done + i >= sources) return;
                    // The first host is added last.
                    const u32 index = done + i + 1 < sources ? done + i + 1 : 0;
                    const u32 position = arguments.call.own_position;
                    const Address source = index == position
                                               ? own.source
                                               : shared.slots[middle + index - (index > position)];
                    const Pack pack = load_pack(source + byte);
                    for_each<4>([&](u32 word) OX_LAMBDA { batch.words[i][word] = pack[word]; });
                    batch.operands[i] = arguments.call.operand;
                });
                with_common_sum(arguments.call.reduction.format,
                                [&](auto kind) OX_LAMBDA { reduce_batch(kind, sum, batch, 0); });
            }
            store_pack<kNotByUs>(own.target + byte,
                                 Pack{sum.words[0], sum.words[1], sum.words[2], sum.words[3]});
        }
    }
};

OX_FN void run(auto, Thread thread, ShortRemoteShared& shared,
               const ShortRemoteArguments& arguments, u32 index) {
    const Task& collective = arguments.call.tasks[kCollectives];
    const Traffic traffic = arguments.call.tasks[kP2p].count ? kP2p : kCollectives;
    const Task& task = arguments.call.tasks[traffic];
    Block block{thread, shared.common, task.device_comm, task.geometry};
    const u32 count = u32(arguments.call.count);
    const u32 end = traffic == kP2p ? least(index + 1, count) : count;
    const u32 middle = traffic == kCollectives ? arguments.call.sends
                       : index < end           ? index + is_sending(arguments.messages[index].port)
                                               : end;
    const bool has_own =
        arguments.messages[count].bytes && (traffic == kCollectives || index == end);
    const ShortRemote remote{block, shared, arguments, traffic, index, middle, end, has_own};

    if (thread.id() == 0) shared.common.halted[0] = shared.common.halted[1] = 0;
    thread.barrier();
    const bool keeps_books = block.is_middle_thread();
    if (keeps_books) {
        const bool counts = collective.count && index == 0;
        const u64 call = counts ? block.begin_collective(0, arguments.call.signature) : 0;
        shared.call = traffic == kP2p ? 0 : u32(call);
        block.begin_task(task, index, traffic == kP2p ? arguments.messages : nullptr);
    }
    if (!remote.run()) return block.hold();
    if (keeps_books && traffic == kP2p) block.end_task(task, task.blocks, index == 0);
    if (keeps_books && collective.count) block.end_task(collective, task.blocks, index == 0);
}

}  // namespace ox
