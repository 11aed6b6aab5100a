// Runs a template or a route over FIFOs. A lane works through items: each is one round on one of
// its chunks. With a lag of 1, a hop of stage s works on the item that stage 0 began s ticks ago,
// so that its data has arrived by the time it is needed.
#pragma once

#include "fifo.h"
#include "mailbox.h"
#include "move.h"
#include "step.h"

namespace ox {

struct PipelineState {
    // Each port's chunk count, twice: the posting wave runs behind the waiting one.
    u64 claimed[2 * kMaxLinks];
    u64 posted[2 * kMaxLinks];
    Route route;
    Hop hops[kMaxHops];
    const FarEnd* far_ends;
    u64 operand;
    u32 call;
};

class Pipeline {
    Block& block;
    Moves& moves;
    PipelineState& state;
    const Collective& op;
    const u32 lane;

public:
    // With no `route`, the operation's steps are the hops.
    OX_FN Pipeline(Block& block, Moves& moves, PipelineState& state, const Collective& op,
                   const u8* route, u32 lane)
        : block(block), moves(moves), state(state), op(op), lane(lane) {
        if (route) {
            load_route(*(const Route*)route);
        } else {
            load_template();
        }
    }

    OX_FN bool run() {
        if (block.is_middle_thread()) state.call = u32(block.begin_collective(lane, op.signature));
        const u64 operand = own_operand(op);
        if (block.thread.id() == 0) state.operand = operand;
        bool headers_due = lane == 0;
        if (headers_due) Mailbox(block, op.signature, lane).send_headers(operand);
        block.thread.barrier();

        const Route& route = state.route;
        const u32 span = route.last_stage * op.lag;
        for (u32 tick = 0; tick <= span || has_item(tick - span); ++tick) {
            OX_NO_UNROLL
            for (u32 index = 0;; ++index) {
                if (headers_due && (index == route.hop_count || state.hops[index].from)) {
                    if (!check_headers()) return false;
                    headers_due = false;
                }
                if (index == route.hop_count) break;
                const Hop& hop = state.hops[index];
                if (tick < hop.stage * op.lag) continue;
                const Item item = item_at(tick - hop.stage * op.lag);
                const bool due = item.round >= hop.first_round && item.round < hop.end_round;
                if (due && has_chunk_at(op, item.offset) && !run_hop(hop, item)) return false;
            }
        }
        for (u32 port = block.thread.id(); port < ports(); port += block.thread.count()) {
            const FifoEnd end = end_of(port, state.claimed[port]);
            end.store_count();
            if (port >= block.ports() && end.sending && !end.draining().wait(op.signature)) break;
        }
        return block.sync();
    }

private:
    struct Item {
        u64 offset;
        u32 round;
    };

    // A braid's chunks take each round in turn, so that one travels while the next is worked on.
    OX_FN Item item_at(u32 number) const {
        const u32 shift = state.route.braid_shift;
        const u32 rounds = state.route.rounds;
        const u32 braid = rounds == 1 ? number >> shift : (number >> shift) / rounds;
        const u32 chunk = (braid << shift) + (number & ((1u << shift) - 1));
        return {(u64(chunk) * op.lanes + lane) * op.chunk_bytes,
                (number >> shift) - braid * rounds};
    }

    // Whether the braid of this item has any chunk.
    OX_FN bool has_item(u32 number) const {
        const u32 shift = state.route.braid_shift;
        return has_chunk_at(op, item_at(number >> shift << shift).offset);
    }

    OX_FN void load_template() {
        for (u32 index = block.reverse_id(); index < op.step_count; index += block.thread.count()) {
            state.hops[index] = hop_of(op.steps[index], op, block.geometry);
        }
        if (block.thread.id() == block.last_thread()) {
            const u16 last_stage = op.steps[op.step_count - 1].stage;
            state.route = {0, 0, kMaxLinks, 0, 1, last_stage, 0, 1, 1, op.step_count, 0};
        }
        load_counts(nullptr, 0);
    }

    OX_FN void load_route(const Route& route) {
        const Hop* hops = (const Hop*)(&route + 1);
        const FarEnd* far_ends = (const FarEnd*)(hops + route.variants * route.hop_count);
        const u32 variant = lane % route.variants;
        const u32 words = route.hop_count * sizeof(Hop) / 8;
        for (u32 word = block.reverse_id(); word < words; word += block.thread.count()) {
            ((u64*)state.hops)[word] = ((const u64*)hops)[variant * words + word];
        }
        if (block.thread.id() == block.last_thread()) {
            state.route = route;
            if (route.order) state.route.order += 2 * variant * route.parts;
            state.far_ends = far_ends;
        }
        load_counts(far_ends, route.far_links);
    }

    OX_FN void load_counts(const FarEnd* far_ends, u32 far_links) {
        const u32 near = block.ports();
        for (u32 port = block.thread.id(); port < near + 2 * far_links;
             port += block.thread.count()) {
            u64 count = 0;
            if (port < near) {
                count = FifoEnd(block, kCollectives, lane, port, 0).stored_count();
            } else if (far_ends[port - near].control) {
                count = FifoEnd(block, kCollectives, lane, far_ends[port - near], 0).stored_count();
            }
            state.claimed[port] = state.posted[port] = count;
        }
    }

    // A route's far links are numbered after the near ones.
    OX_FN u32 ports() const { return block.ports() + 2 * state.route.far_links; }
    OX_FN FifoEnd end_of(u32 port, u64 count) const {
        if (port < block.ports()) return FifoEnd(block, kCollectives, lane, port, count);
        return FifoEnd(block, kCollectives, lane, state.far_ends[port - block.ports()], count);
    }

    // Whether only its sender knows a chunk's operand.
    OX_FN bool has_own_operands() const {
        return op.reduction.operand != kCommon || (op.route && op.reduction.fold == kSum);
    }

    OX_FN u32 part_at(u32 position, u32 round) const {
        const Route& route = state.route;
        if (round) position = (position + round * route.turn) % route.parts;
        return route.order ? load<u16>(route.order + 2 * position) : position;
    }

    // After the first sends, which hide the headers' trip, and before any wait for data.
    OX_FN bool check_headers() {
        const Mailbox box(block, op.signature, lane);
        box.check_headers(state.operand);
        if (!block.sync()) return false;
        box.count_round();
        box.scrub_if_due();
        return true;
    }

    OX_FN bool run_hop(const Hop& hop, const Item item) {
        for (u32 port = block.thread.id(); port < ports(); port += block.thread.count()) {
            if (!prepare(hop, item, port)) break;
        }
        if (!block.sync()) return false;

        Reduction reduction = op.reduction;
        if (hop.duty != kFinish) reduction.divisor = 0;
        if (hop.shape == kChained) {
            carry_on(block.thread, moves, hop.from ? moves.sources[0] : 0,
                     moves.sources[hop.own_position], state.operand, reduction,
                     state.route.widening, hop.duty == kFinish, count_of(hop.to));
        } else if (hop.duty != kMove) {
            reduce_all(block.thread, moves, block.common.operands, reduction,
                       count_of(hop.from) + 1, hop.own_position, count_of(hop.to));
        } else {
            const bool fused = hop.shape == kFused;
            copy_all(block.thread, moves, fused ? 1 : count_of(hop.from | hop.to),
                     fused ? count_of(hop.to) : 1, op.chunk_bytes);
        }
        block.thread.barrier();

        // The last wave pays for the fence while the first already prepares the next hop.
        for (u32 port = block.reverse_id(); port < ports(); port += block.thread.count()) {
            if (has(is_sending(port) ? hop.to : hop.from, peer_of(port)))
                end_of(port, state.posted[port]++).post();
        }
        return true;
    }

    // Claims the port's slot, if the hop uses it, and enters it in the moves. This rank's own two
    // ports stand for its input and its output.
    OX_FN bool prepare(const Hop& hop, const Item item, u32 port) {
        const u32 link = peer_of(port);
        const bool sending = is_sending(port);
        const bool linked = has(sending ? hop.to : hop.from, link);
        const bool per_peer = hop.shape == kPerPeer;
        if (!linked && (per_peer || link != block.geometry.rank)) return true;

        const u32 part = part_at(hop.position + (per_peer ? link : 0), item.round);
        const Chunk chunk(op, hop, part, item.offset);
        const bool merged = sending ? hop.duty != kMove : hop.input_is_merged;
        u64 operand = merged ? state.route.merged_operand : state.operand;
        Address slot = 0;
        if (linked) {
            const bool wide = hop.shape == kChained && hop.duty == kMerge;
            const u32 bytes = wide ? (chunk.bytes + 7 & ~7u) * state.route.widening : chunk.bytes;
            const FifoEnd end = end_of(port, state.claimed[port]++);
            FifoEnd::Label label = {op.signature, state.call, bytes, operand, has_own_operands()};
            if (!end.claim(label)) return false;
            operand = label.operand;
            slot = end.slot();
        }

        if (per_peer) {
            const u32 copy = position_in(hop.from | hop.to, link);
            moves.sources[copy] = sending ? chunk.input : slot;
            moves.slots[copy] = sending ? slot : 0;
            moves.outputs[copy] = chunk.output;
            moves.bytes[copy] = chunk.bytes;
        } else if (sending && linked) {
            moves.slots[position_in(hop.to, link)] = slot;
        } else if (sending) {
            moves.outputs[0] = chunk.output;
            moves.bytes[0] = hop.to || chunk.output ? chunk.bytes : 0;
        } else if (linked || hop.input_place) {
            const u32 before = position_in(hop.from, link);
            const u32 source = !linked ? hop.own_position
                                       : before + (hop.input_place && before >= hop.own_position);
            moves.sources[source] = linked ? slot : chunk.input;
            block.common.operands[source] = operand;
        }
        return true;
    }
};

}  // namespace ox
