// A FIFO with credits. Its slots and its `posted` counter lie in the receiver's memory and its
// `freed` counter in the sender's, so each side polls only its own memory. On a remote link the
// other side is this rank's proxy, and both counters lie in host memory.
#pragma once

#include "prims/block.h"

namespace ox {

// Where one end of a FIFO lies.
struct alignas(16) Port {
    Address own_control;
    Address peer_control;
    Address slots;
    u32 slot_gap;
    // A local peer's number, or a remote one's rank plus kMaxLinks.
    u16 peer;
    bool sending;

    OX_FN static Port local(const Block& block, Traffic traffic, u32 channel, u32 port) {
        const Address inbox = block.common.links[peer_of(port)].inbox;
        const Address outbox = block.common.links[peer_of(port)].outbox;
        const u32 control = block.channel_at(channel) + traffic * kControlBytes;
        return {inbox + control,
                outbox + control,
                (is_sending(port) ? outbox : inbox) + block.fifo_at(traffic, channel),
                block.geometry.slot_bytes[traffic],
                u16(peer_of(port)),
                is_sending(port)};
    }

    OX_FN static Port remote(const RemoteEnd& end, u32 channel) {
        const Address control = end.control + channel * kControlBytes;
        const u32 gap = kRemoteHeaderBytes + end.slot_bytes;
        const Address slots = end.slots + channel * kSlots * gap + kRemoteHeaderBytes;
        return {control, control, slots, gap, u16(kMaxLinks + end.rank), end.sending != 0};
    }
};

// One end of a FIFO, at its chunk number `count`.
class FifoEnd {
    const Block& block;
    Traffic traffic;
    u32 channel;
    u32 peer;
    u64 count;
    Address own_control;
    Address peer_control;
    Address chunk;
    // How many slots a wait is for, and the launch that waits for them all.
    u32 wanted = 1;
    u64 launch = 0;

public:
    const bool sending;

    OX_FN FifoEnd(const Block& block, Traffic traffic, u32 channel, const Port& port, u64 count)
        : block(block),
          traffic(traffic),
          channel(channel),
          peer(port.peer),
          count(count),
          own_control(port.own_control),
          peer_control(port.peer_control),
          chunk(port.slots + index() * port.slot_gap),
          sending(port.sending) {}

    OX_FN FifoEnd(const Block& block, Traffic traffic, u32 channel, u32 port, u64 count)
        : FifoEnd(block, traffic, channel, Port::local(block, traffic, channel, port), count) {}

    OX_FN FifoEnd(const Block& block, Traffic traffic, u32 channel, const RemoteEnd& remote,
                  u64 count)
        : FifoEnd(block, traffic, channel, Port::remote(remote, channel), count) {}

    // The count with which the last launch left this end. A remote end reads back what it posted.
    OX_FN u64 stored_count() const {
        return is_remote() ? block.thread.load_relaxed(signal()) : load<u64>(counter());
    }
    OX_FN void store_count() const {
        if (!is_remote()) store<u64>(counter(), count);
    }

    // The same sending end, but ready only once the proxy has sent all. A launch waits for that, so
    // that a process may exit as soon as its calls have finished. It leaves the wait to a later
    // launch that is enqueued and sends here too, so calls in a row do not each pay a round trip.
    OX_FN FifoEnd draining(u64 own_launch) const {
        FifoEnd end = *this;
        end.wanted = kSlots;
        end.launch = own_launch;
        return end;
    }

    // Whether the slot is free to fill, or full to read. Only `acquire` makes it safe to touch.
    OX_FN bool looks_ready() const {
        const u64 theirs = block.thread.load_relaxed(watched());
        const bool may_leave = wanted == kSlots && is_followed(launch);
        return lead(theirs) >= wanted || may_leave;
    }

    OX_FN bool is_followed(u64 own_launch) const {
        return block.thread.load_relaxed(own_control + kLatestLaunchAt) > own_launch;
    }

    // Also false, after a failure, if the counter holds what no peer would write.
    OX_FN bool acquire(u64 signature) const {
        const u64 theirs = block.thread.load_acquire(watched());
        if (!OX_LIKELY(lead(theirs) <= kSlots)) block.fail(kDamaged, peer, signature, theirs);
        return lead(theirs) >= wanted && lead(theirs) <= kSlots;
    }

    OX_FN bool may_still_come(u64 signature) const {
        const Awaited awaited = {Awaited::word_for(peer, sending, channel, count), signature,
                                 traffic, is_remote() ? own_control + kBrokenAt : 0};
        return block.may_still_come(awaited, [&]() OX_LAMBDA { return looks_ready(); });
    }

    // On false the thread must send nothing more, and go to the next sync().
    OX_FN bool drain(u64 signature, u64 own_launch) const {
        const FifoEnd end = draining(own_launch);
        return end.poll(signature, [&]() OX_LAMBDA { return end.looks_ready(); });
    }

    OX_FN Address slot() const { return chunk; }

    // What goes with a chunk. `call` counts the channel's collectives.
    struct Label {
        u64 signature;
        u32 call;
        u32 bytes;
        // A receiver gets the sender's in its place, if it needs that.
        u64 operand;
        bool needs_operand;
    };

    // For a sender that has acquired its slot.
    OX_FN void send_label(const Label& label) const {
        const Address at = header();
        store<u64>(OX_FIELD(at, Header, signature), label.signature);
        store<u64>(OX_FIELD(at, Header, operand), label.operand);
        block.thread.store_relaxed(OX_FIELD(at, Header, seal), seal_of(label));
        if (is_remote()) block.thread.store_relaxed(headers() + 8 * index(), label.bytes);
    }

    // If the slot is ready, takes it and sends the label, or checks it against the sender's. Of the
    // blocks that share a slot, only one `labels` it.
    OX_FN bool try_claim(Label& label, bool labels = true) const {
        const Address at = header();
        const u64 seal = seal_of(label);
        // Read along with the counter, which saves a round trip. A stale seal never equals this
        // one.
        const u64 early = sending ? 0 : block.thread.load_relaxed(OX_FIELD(at, Header, seal));
        if (!acquire(label.signature)) return false;
        if (sending && labels) send_label(label);
        if (sending) return true;
        if (OX_LIKELY(early == seal && !label.needs_operand)) return true;
        const Header theirs = {load<u64>(OX_FIELD(at, Header, signature)),
                               load<u64>(OX_FIELD(at, Header, operand)),
                               load<u64>(OX_FIELD(at, Header, seal))};
        label.operand = theirs.operand;
        if (theirs.seal == seal) return true;
        const bool is_same_call = theirs.signature == label.signature ||
                                  differ_in_type_alone(label.signature, theirs.signature);
        const u64 stamp = theirs.seal - theirs.signature;
        if (is_same_call && stamp == seal - label.signature) return true;
        const bool damaged = u32(stamp * kUnmix) != u32(count);
        const FaultKind kind = damaged ? kDamaged : is_same_call ? kOutOfStep : kMismatch;
        block.fail(kind, peer, label.signature, damaged ? theirs.seal : theirs.signature);
        return false;
    }

    OX_FN bool claim(Label& label, bool labels = true) const {
        return poll(label.signature, [&]() OX_LAMBDA { return try_claim(label, labels); });
    }

    // Hands the slot to the other side. A barrier must lie between this and the block's accesses.
    OX_FN void post() const {
        if (!sending) block.thread.store_after_reads(signal(), count + 1);
        if (sending && kFlushesPorts && !is_remote() && block.common.links[peer].flush)
            block.thread.flush_port(block.common.links[peer].flush);
        if (sending) block.thread.store_release(signal(), count + 1);
    }

private:
    // An odd number and its inverse. Mixing keeps a wrong signature and a wrong count from
    // cancelling out in the seal.
    static constexpr u64 kMix = 0x9e3779b97f4a7c15;
    static constexpr u64 kUnmix = 0xf1de83e19937733d;
    static_assert(kMix * kUnmix == 1);

    // An attempt that fails for good has halted the rank, which the next check finds.
    template <class Attempt>
    OX_FN bool poll(u64 signature, Attempt attempt) const {
        for (u32 spins = 0; !attempt();) {
            do {
                block.thread.pause(++spins);
                if (!OX_LIKELY(spins % kSpinsPerCheck) && !may_still_come(signature)) return false;
            } while (!kCheapAcquire && !looks_ready());
        }
        return true;
    }

    OX_FN Address headers() const { return (sending ? peer_control : own_control) + kHeadersAt; }
    OX_FN Address header() const {
        return is_remote() ? chunk - kRemoteHeaderBytes : headers() + sizeof(Header) * index();
    }
    OX_FN u64 seal_of(const Label& label) const {
        return label.signature + (u64(label.call) << 32 | u32(count)) * kMix;
    }

    OX_FN bool is_remote() const { return peer >= kMaxLinks; }
    OX_FN u32 index() const { return u32(count) % kSlots; }
    OX_FN Address counter() const { return block.counter_at(channel, traffic, 2 * peer + sending); }
    OX_FN Address watched() const { return own_control + (sending ? kFreedAt : kPostedAt); }
    OX_FN Address signal() const { return peer_control + (sending ? kPostedAt : kFreedAt); }

    // How many slots are ready. It is a difference, so that the counters may wrap.
    OX_FN u64 lead(u64 theirs) const { return theirs + (sending ? kSlots : 0) - count; }
};

}  // namespace ox
