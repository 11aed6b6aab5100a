// A small all-to-all across hosts of one size. Each rank collects what its host has for the ranks
// of its rail, so it sends one message to each host, and not one to each rank.
#pragma once

#include "prims/fifo.h"

namespace ox {

enum RailPhase : u32 { kToRails, kToHosts, kToOutput, kRailPhases };

// Where one rank's part for another goes. A source of 0 means that there is nothing to do.
struct PartMove {
    Address source;
    Address target;
};

// Pure, and the verifier calls it too. Two hosts meet on the channel of the sum of their numbers,
// so a channel reads all of its share of the input before it writes that of the output.
struct RailLayout {
    const CollectiveOp& op;
    const ScheduleHeader& header;
    const Geometry& geometry;
    const u32& channel;

    OX_FN u32 own_host() const { return header.own_host; }
    // The hosts that this channel serves, perhaps with this rank's own.
    OX_FN u32 host(u32 index) const {
        return (channel + op.channels - own_host() % op.channels) % op.channels +
               index * op.channels;
    }
    OX_FN u32 hosts() const {
        return (header.rail_hosts - host(0) + op.channels - 1) / op.channels;
    }
    // From one part to the next in a slot.
    OX_FN u32 gap() const { return u32(op.part_bytes + sizeof(Pack) - 1) & ~u32(sizeof(Pack) - 1); }

    // `slots` are by link. A local slot has a part for each host, and a remote one a part for each
    // local rank.
    OX_FN PartMove move(RailPhase phase, u32 local_rank, u32 index, const Address* slots) const {
        const bool is_own_rail = local_rank == geometry.rank;
        const bool is_own_host = host(index) == own_host();
        const u32 position = host(index) * geometry.ranks + local_rank;
        const u64 part = load<u16>(header.order + 2 * position) * op.part_bytes;
        const Address local = slots[local_rank] + index * gap();
        const Address remote = slots[geometry.ranks + index] + local_rank * gap();
        if (phase == kToRails) return {is_own_rail ? 0 : op.input + part, local};
        if (phase == kToOutput) return {is_own_host ? 0 : remote, op.output + part};
        return {is_own_rail ? op.input + part : local, is_own_host ? op.output + part : remote};
    }
};

// By link: first the local ranks, then the channel's hosts.
struct RailSlots {
    Address addresses[2 * kMaxLinks];
    u64 counts[2 * kMaxLinks];
};

struct RailExchange {
    Block& block;
    const RailLayout& layout;
    // A receiving and a sending one for each host.
    const RemoteEnd* ends;
    RailSlots& slots;
    const u32& call;
    const u64& launch;

    OX_FN bool run() const {
        const u64& signature = layout.op.signature;
        OX_NO_UNROLL
        for (u32 phase = kToRails; phase < kRailPhases; ++phase) {
            each_port(RailPhase(phase), [&](const Port& port, u32 link) OX_LAMBDA {
                slots.counts[link] = end_of(port, 0).stored_count();
                const FifoEnd end = end_of(port, slots.counts[link]);
                // Only a remote link needs the length.
                FifoEnd::Label label = {signature, call, block.geometry.ranks * layout.gap(), 0,
                                        false};
                slots.addresses[link] = end.slot();
                return end.claim(label);
            });
            if (!block.sync()) return false;
            copy_parts(RailPhase(phase));
            block.thread.barrier();
            each_port(RailPhase(phase), [&](const Port& port, u32 link) OX_LAMBDA {
                end_of(port, slots.counts[link]).post();
                end_of(port, slots.counts[link] + 1).store_count();
                return true;
            });
        }
        each_port(kToHosts, [&](const Port& port, u32) OX_LAMBDA {
            return !port.sending ||
                   end_of(port, end_of(port, 0).stored_count()).drain(signature, launch);
        });
        return block.sync();
    }

private:
    OX_FN FifoEnd end_of(const Port& port, u64 count) const {
        return FifoEnd(block, kCollectives, layout.channel, port, count);
    }

    // A link falls to the same thread in every phase. `work` returns false to stop.
    template <class Work>
    OX_FN void each_port(RailPhase phase, Work work) const {
        const u32 local = block.geometry.ranks;
        for (u32 link = block.thread.id(); link < local + layout.hosts();
             link += block.thread.count()) {
            const bool is_local = link < local;
            const u32 host = layout.host(link - local);
            if (is_local ? phase == kToOutput || link == block.geometry.rank
                         : phase == kToRails || host == layout.own_host())
                continue;
            const Port port = is_local ? Port::local(block, kCollectives, layout.channel,
                                                     2 * link + (phase == kToRails))
                                       : Port::remote(ends[2 * host + (phase == kToHosts)], 0);
            if (!work(port, link)) return;
        }
    }

    // Parts are short, so each thread takes single packs.
    OX_FN void copy_parts(RailPhase phase) const {
        const u32 packs = layout.gap() / sizeof(Pack), local = block.geometry.ranks;
        const u32 all = packs * local * layout.hosts();
        for (u32 item = block.thread.id(); item < all; item += block.thread.count()) {
            const u32 part = item / packs, at = item % packs * sizeof(Pack);
            const auto [source, target] =
                layout.move(phase, part % local, part / local, slots.addresses);
            const u32 left = u32(layout.op.part_bytes) - at;
            if (!source) continue;
            if (left >= sizeof(Pack) && Tile<1>::is_aligned(source | target)) {
                store_pack<kSoon>(target + at, load_pack(source + at));
            } else {
                u32 words[4];
                load_clipped<4>(source + at, left, words);
                store_clipped<4>(target + at, left, words);
            }
        }
    }
};

}  // namespace ox
