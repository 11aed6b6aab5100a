// One round of messages that carry their flag in the data: no fence and no credit.
//
// In every round each rank sends a header to each peer, and waits for each peer's. A peer's header
// for round k + 1 proves that it has read round k, so two LL buffers used in turn are enough. The
// header holds the call's signature, and every collective starts with a round on channel 0, so
// ranks that disagree find out whichever algorithms they chose.
#pragma once

#include "prims/block.h"
#include "prims/red_op.h"

namespace ox {

// Flags repeat after 2^31 rounds, so both LL buffers are wiped twice in that time.
constexpr u64 kClearPeriod = u64(1) << 30;

class LlBuffer {
    const Block& block;
    u64 signature;
    u32 channel;
    u64 sequence;
    u32 flag;
    u32 offset;

public:
    // The channel's current round. Its flag is never 0, which is what a wiped LL buffer holds.
    OX_FN LlBuffer(const Block& block, u64 signature, u32 channel)
        : LlBuffer(block, signature, channel, load<u64>(block.sequence_at(channel))) {}

    OX_FN LlBuffer(const Block& block, u64 signature, u32 channel, u64 sequence)
        : block(block),
          signature(signature),
          channel(channel),
          sequence(sequence),
          flag(u32(sequence) | 1u << 31),
          offset(block.channel_at(channel) + block.ll_buffer_at(sequence & 1)) {}

    // Makes the next round the channel's current one. Barriers must lie on both sides of this.
    OX_FN void count_round() const {
        if (block.thread.id() == 0) store<u64>(block.sequence_at(channel), sequence + 1);
    }

    OX_FN u64 round() const { return sequence; }

    // This round's LL buffer in one end of a link.
    OX_FN Address in(Address end) const { return end + offset; }
    OX_FN Address inbox(u32 peer) const { return in(block.common.links[peer].inbox); }
    OX_FN Address outbox(u32 peer) const { return in(block.common.links[peer].outbox); }

    // Where a stage's line for the payload at `byte` lies in an LL buffer.
    OX_FN u32 line_at(u32 stage, u32 byte) const {
        return kLlBufferHeaderBytes + 2 * (stage * block.geometry.ll_buffer_payload + byte);
    }

    OX_FN void send(Address at, u32 low, u32 high) const {
        block.thread.store_line(at, {low | u64(flag) << 32, high | u64(flag) << 32});
    }

    // Fills `words[i]` from the line at `at[i]`, which `peers[i]` sends, wherever `at[i]` is not 0.
    template <u32 Count>
    OX_FN bool receive(const Address (&at)[Count], const u32 (&peers)[Count],
                       u32 (&words)[Count][2]) const {
        // Returns the first peer whose line is missing.
        const auto poll = [&]() OX_LAMBDA {
            Line lines[Count];
            block.thread.load_lines(at, lines);
            u32 missing = kMaxLinks;
            OX_UNROLL
            for (u32 done = 0; done < Count; ++done) {
                const u32 i = Count - 1 - done;
                if (!at[i]) continue;
                words[i][0] = u32(lines[i].low);
                words[i][1] = u32(lines[i].high);
                missing = has_arrived(lines[i]) ? missing : peers[i];
            }
            return missing;
        };
        for (u32 spins = 1;; ++spins) {
            const u32 missing = poll();
            if (missing == kMaxLinks) return true;
            block.thread.pause(spins);
            if (OX_LIKELY(spins % kSpinsPerCheck != 0)) continue;
            const auto delivered = [&]() OX_LAMBDA { return poll() != missing; };
            const u64 word = Awaited::word_for(missing, false, channel, ~sequence);
            if (!block.may_still_come({word, signature, kCollectives, 0}, delivered)) return false;
        }
    }

    OX_FN void send_headers(u64 operand) const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            if (peer == block.geometry.rank) continue;
            send(outbox(peer), u32(signature), u32(signature >> 32));
            send(outbox(peer) + sizeof(Line), u32(operand), u32(operand >> 32));
        }
    }

    // Leaves each rank's operand in shared memory, if given this rank's.
    OX_FN bool check_headers(const u64* operand = nullptr) const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            if (operand) block.common.operands[peer] = *operand;
            if (peer == block.geometry.rank) continue;
            u32 header[2][2] = {};
            if (!receive<2>({inbox(peer), inbox(peer) + sizeof(Line)}, {peer, peer}, header))
                return false;
            if (operand) block.common.operands[peer] = element<u64, 8>(header[1], 0);
            if (!compare(peer, element<u64, 8>(header[0], 0))) return false;
        }
        return true;
    }

    // Where a call may be direct, these follow the headers: a view for each peer, or none.
    OX_FN void send_views(const View* views) const {
        const u32 ranks = block.geometry.ranks;
        for (u32 peer = block.reverse_id(); peer < ranks; peer += block.thread.count()) {
            if (peer == block.geometry.rank) continue;
            const View view = views ? views[peer] : View{};
            send(outbox(peer) + 2 * sizeof(Line), u32(view.input), u32(view.input >> 32));
            send(outbox(peer) + 3 * sizeof(Line), u32(view.output), u32(view.output >> 32));
        }
    }

    // After `check_headers`, since a peer that makes another call may send none.
    OX_FN bool receive_view(u32 peer, View& view) const {
        const Address at = inbox(peer) + 2 * sizeof(Line);
        u32 words[2][2] = {};
        if (!receive<2>({at, at + sizeof(Line)}, {peer, peer}, words)) return false;
        view = {element<u64, 8>(words[0], 0) & ~Address(kVoteBits), element<u64, 8>(words[1], 0)};
        return true;
    }

    // A header and a view, for one peer.
    OX_FN void send_question(const Link& link, u64 operand, View view) const {
        const u64 words[] = {signature, operand, view.input, view.output};
        for_each<4>([&](u32 i) OX_LAMBDA {
            send(in(link.outbox) + i * sizeof(Line), u32(words[i]), u32(words[i] >> 32));
        });
    }

    // `check_headers` and `receive_view` in one trip to memory, and an acquire. It keeps the votes.
    OX_FN bool receive_question(u32 peer, View& view) const {
        const Address at = inbox(peer);
        Line lines[4];
        const auto is_ready = [&]() OX_LAMBDA {
            constexpr u32 kLine = sizeof(Line);
            block.thread.load_lines({at, at + kLine, at + 2 * kLine, at + 3 * kLine}, lines);
            const bool has_acquired = !kCheapAcquire || acquires(at);
            const bool has_view = has_arrived(lines[2]) && has_arrived(lines[3]);
            const bool has_header = has_arrived(lines[0]), differs = !matches(payload_of(lines[0]));
            return has_acquired & has_header & (has_view | differs);
        };
        if (!await(peer, is_ready)) return false;
        if (!kCheapAcquire) acquires(at);
        view = {payload_of(lines[2]), payload_of(lines[3])};
        return compare(peer, payload_of(lines[0]));
    }

    // Waits for a line that carries no data, and acquires. Unless it `counts`, only a failure ends
    // the wait.
    OX_FN bool await_signal(u32 peer, u32 line, bool counts) const {
        const Address at = inbox(peer) + line;
        const auto is_ready = [&]() OX_LAMBDA {
            return (kCheapAcquire ? acquires(at) : has_flag(block.thread.load_relaxed(at))) &&
                   counts;
        };
        return await(peer, is_ready) && (kCheapAcquire || acquires(at));
    }

    // After a barrier that follows the round's last receive.
    // No peer writes this LL buffer again before it has our next header, which follows the fence.
    OX_FN void clear_if_due() const {
        if (OX_LIKELY(sequence % kClearPeriod < kClearPeriod - 2)) return;
        for (u32 peer = 0; peer < block.geometry.ranks; ++peer) {
            if (peer == block.geometry.rank) continue;
            const u32 gap = sizeof(Line) * block.thread.count();
            for (u32 at = sizeof(Line) * block.thread.id(); at < block.ll_buffer_bytes();
                 at += gap) {
                block.thread.store_line(inbox(peer) + at, {});
            }
        }
        // In this order, so that the fence of a wave that sends covers the other waves' wipes.
        block.thread.barrier();
        block.thread.fence();
    }

private:
    OX_FN bool has_flag(u64 word) const { return u32(word >> 32) == flag; }
    OX_FN bool has_arrived(Line line) const { return has_flag(line.low) && has_flag(line.high); }
    OX_FN bool acquires(Address at) const { return has_flag(block.thread.load_acquire(at)); }
    OX_FN static u64 payload_of(Line line) { return u32(line.low) | line.high << 32; }

    OX_FN bool matches(u64 theirs) const {
        return theirs == signature || differ_in_type_alone(signature, theirs);
    }
    OX_FN bool compare(u32 peer, u64 theirs) const {
        if (!OX_LIKELY(matches(theirs))) block.fail(kMismatch, peer, signature, theirs);
        return matches(theirs);
    }

    template <class Ready>
    OX_FN bool await(u32 peer, Ready is_ready) const {
        const u64 word = Awaited::word_for(peer, false, channel, ~sequence);
        for (u32 spins = 1; !is_ready(); ++spins) {
            block.thread.pause(spins);
            if (OX_LIKELY(spins % kSpinsPerCheck != 0)) continue;
            if (!block.may_still_come({word, signature, kCollectives, 0}, is_ready)) return false;
        }
        return true;
    }
};

}  // namespace ox
