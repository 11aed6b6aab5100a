// Runs a template or a route over FIFOs.
//
// Between two hops the whole block waits, so three waves share what must be done then: the last
// posts the hop before, the first claims the slots of this one, and the middle one plans the next.
#pragma once

#include "exec/role.h"
#include "exec/step_order.h"
#include "prims/data_op.h"
#include "prims/fifo.h"
#include "prims/ll_buffer.h"

namespace ox {

constexpr u32 kPortsWithRoles = 32;

// What a port needs in order to claim its slot.
struct alignas(16) Claim {
    u64 operand;
    u32 bytes;
    u8 source;
    bool linked;
};

struct Plan {
    Job job;
    u32 hop;
    bool exists;
    bool receives;
    Claim claims[2 * kMaxLinks];
};

struct PipelineState {
    Port ports[2 * kMaxLinks];
    // Each port's chunk count, for each of the three waves.
    u64 planned[2 * kMaxLinks];
    u64 claimed[2 * kMaxLinks];
    u64 posted[2 * kMaxLinks];
    // A template's, by step and port, among no more ranks than a GPU host usually has.
    Role roles[kMaxTemplateSteps][kPortsWithRoles];
    // By the parity of the job, as the moves are.
    Plan plans[2];
    ScheduleHeader route;
    ScheduleStep hops[kMaxScheduleSteps];
    u64 operand;
    // Of the headers.
    u64 round;
    u32 call;
};

class Pipeline {
    // Seldom, since the next fence waits for a write to the host.
    static constexpr u32 kChunksPerReport = 512;

    Block& block;
    Moves (&moves)[2];
    PipelineState& state;
    const Collective& op;
    const u32& channel;
    StepOrder schedule;
    u32 latest_hop = 0;
    bool is_route = false;
    bool headers_due = false;

public:
    OX_FN Pipeline(Block& block, Moves (&moves)[2], PipelineState& state, const Collective& op,
                   const u32& channel)
        : block(block),
          moves(moves),
          state(state),
          op(op),
          channel(channel),
          schedule(op, state.route, state.hops, channel) {}

    // With no `route`, the operation's steps are the hops.
    OX_FN void start(const ScheduleHeader* route) {
        is_route = route;
        headers_due = has_headers();
        if (block.is_messenger()) {
            const u64 operand = own_operand(op);
            const LlBuffer box(block, op.signature, channel);
            if (headers_due) box.send_headers(operand);
            if (op.access == kUnregistered) box.send_views(nullptr);
            if (block.reverse_id() == 0) {
                state.operand = operand;
                state.round = box.round();
            }
        }
        route ? load_route(*route) : load_template();
        block.thread.barrier();
    }

    // Waits for the slots of job `number`, unless there is none. The first is planned here too.
    OX_FN bool prepare(u32 number) {
        const Plan& current = state.plans[number % 2];
        for (u32 ahead = number ? 1 : 0;; ++ahead) {
            if (ahead && !current.exists) return false;
            if (block.id_from_middle() < ports()) plan((number + ahead) % 2);
            if (ahead) break;
            block.thread.barrier();
        }
        latest_hop = current.hop;
        // After the first sends, which hide the headers' trip, and before any data is used.
        const bool checks = headers_due && current.receives;
        headers_due &= !checks;
        if (checks && !ll_buffer().check_headers()) return true;
        for (u32 port = block.thread.id(); port < ports(); port += block.thread.count()) {
            if (!claim(current.claims[port], port)) break;
        }
        return true;
    }

    OX_FN void post() {
        const ScheduleStep& hop = state.hops[latest_hop];
        for (u32 port = block.reverse_id(); port < ports(); port += block.thread.count()) {
            const FifoEnd end = end_of(port, state.posted[port]);
            if (!has(is_sending(port) ? hop.to : hop.from, peer_of(port))) continue;
            end.post();
            if (!OX_LIKELY(++state.posted[port] % kChunksPerReport))
                block.report_progress(kCollectives, channel, state.posted[port]);
        }
    }

    OX_FN bool finish() {
        const bool is_sound = !headers_due || ll_buffer().check_headers();
        for (u32 port = block.thread.id(); is_sound && port < ports();
             port += block.thread.count()) {
            const FifoEnd end = end_of(port, state.claimed[port]);
            end.store_count();
            if (port >= block.ports() && end.sending && !end.draining().wait(op.signature)) break;
        }
        if (!block.sync()) return false;
        if (has_headers()) {
            ll_buffer().count_round();
            ll_buffer().scrub_if_due();
        }
        return true;
    }

private:
    // Channel 0 compares the call with the local ranks', and every channel does if it might be
    // direct.
    OX_FN bool has_headers() const { return channel == 0 || op.access != kStaged; }
    OX_FN LlBuffer ll_buffer() const { return LlBuffer(block, op.signature, channel, state.round); }

    OX_FN void load_template() {
        const u32 ports = least(block.ports(), kPortsWithRoles);
        for (u32 item = block.id_from_middle(); item < op.step_count * ports;
             item += block.thread.count()) {
            const u32 step = item / ports;
            const u32 port = item - step * ports;
            const ScheduleStep hop = hop_of(op.steps[step], op, block.geometry);
            if (port == 0) state.hops[step] = hop;
            const Part part = part_of(op, hop, position_of(hop, port));
            state.roles[step][port] = role_in(hop, part, block.geometry.rank, port);
        }
        if (block.thread.id() == block.last_thread()) {
            const u16 last_stage = op.steps[op.step_count - 1].stage;
            state.route = {0, 0, kMaxLinks, 0, 1, last_stage, 0, 1, 1, op.step_count, 0};
        }
        load_ports(nullptr, 0);
    }

    OX_FN void load_route(const ScheduleHeader& route) {
        const ScheduleStep* hops = (const ScheduleStep*)(&route + 1);
        const RemoteEnd* remote_ends = (const RemoteEnd*)(hops + route.variants * route.step_count);
        const u32 variant = channel % route.variants;
        const u32 words = route.step_count * sizeof(ScheduleStep) / 8;
        for (u32 word = block.reverse_id(); word < words; word += block.thread.count()) {
            ((u64*)state.hops)[word] = ((const u64*)hops)[variant * words + word];
        }
        if (block.thread.id() == block.last_thread()) {
            state.route = route;
            if (route.order) state.route.order += 2 * variant * route.parts;
        }
        load_ports(remote_ends, route.remote_links);
    }

    OX_FN void load_ports(const RemoteEnd* remote_ends, u32 remote_links) {
        const u32 local = block.ports();
        for (u32 number = block.thread.id(); number < local + 2 * remote_links;
             number += block.thread.count()) {
            const bool is_local = number < local;
            const Port port = is_local ? Port::local(block, kCollectives, channel, number)
                                       : Port::remote(remote_ends[number - local], channel);
            const bool is_used = is_local || remote_ends[number - local].control;
            state.ports[number] = port;
            state.planned[number] = state.claimed[number] = state.posted[number] =
                is_used ? FifoEnd(block, kCollectives, channel, port, 0).stored_count() : 0;
        }
    }

    // A route's remote links are numbered after the local ones.
    OX_FN u32 ports() const { return block.ports() + 2 * state.route.remote_links; }
    OX_FN FifoEnd end_of(u32 port, u64 count) const {
        return FifoEnd(block, kCollectives, channel, state.ports[port], count);
    }

    // Whether only its sender knows a chunk's operand.
    OX_FN bool has_own_operands() const {
        return op.reduction.operand != kCommon || (is_route && op.reduction.op == kSum);
    }

    OX_FN static u32 position_of(const ScheduleStep& hop, u32 port) {
        return hop.position + (hop.shape == kPerPeer ? peer_of(port) : 0);
    }

    OX_FN Role role_at(const ScheduleStep& hop, u32 round, u32 port) const {
        const ScheduleHeader& route = state.route;
        const u32 link = peer_of(port);
        const u32 rank = block.geometry.rank;
        if (!has(hop.from | hop.to, link) && (hop.shape == kPerPeer || link != rank))
            return Role::idle({});
        u32 position = position_of(hop, port);
        if (round) position = (position + round * route.rotation) % route.parts;
        const u32 part = route.order ? load<u16>(route.order + 2 * position) : position;
        return role_in(hop, part_of(op, hop, part), rank, port);
    }

    OX_FN void plan(u32 parity) {
        Plan& plan = state.plans[parity];
        u32 index = 0;
        Item item = {};
        const bool exists = schedule.advance(index, item);
        const ScheduleStep& hop = state.hops[index];
        if (block.id_from_middle() == 0) {
            plan.job = job_of(hop);
            plan.hop = index;
            plan.exists = exists;
            plan.receives = hop.from;
        }
        for (u32 port = block.id_from_middle(); exists && port < ports();
             port += block.thread.count()) {
            const Role role = OX_LIKELY(!is_route && block.ports() <= kPortsWithRoles)
                                  ? state.roles[index][port]
                                  : role_at(hop, item.round, port);
            plan.claims[port] = enter(moves[parity], hop, role, item.offset, port);
        }
    }

    OX_FN Job job_of(const ScheduleStep& hop) const {
        const bool per_peer = hop.shape == kPerPeer;
        return {.phase = hop.phase,
                .is_chained = hop.shape == kChained,
                .sources = per_peer             ? count_of(hop.from | hop.to)
                           : hop.phase == kMove ? 1
                                                : count_of(hop.from) + 1,
                .targets = per_peer ? 1 : count_of(hop.to),
                .own = hop.own_position,
                .longest = op.chunk_bytes};
    }

    OX_FN Claim enter(Moves& moves, const ScheduleStep& hop, const Role& role, u64 offset,
                      u32 port) {
        const bool sending = is_sending(port);
        const Chunk chunk(op, role.part, offset);
        const Address slot = end_of(port, state.planned[port]).slot();
        const bool merged = sending ? hop.phase != kMove : hop.input_is_merged;
        const bool wide = hop.shape == kChained && hop.phase == kMerge;
        const Claim claim = {merged ? state.route.merged_operand : state.operand,
                             wide ? (chunk.bytes + 7 & ~7u) * state.route.widening : chunk.bytes,
                             role.source, role.linked};
        state.planned[port] += role.linked;
        if (role.source != kNoEntry)
            moves.sources[role.source] = role.linked && !sending ? slot : chunk.input;
        if (role.slot != kNoEntry) moves.slots[role.slot] = sending ? slot : 0;
        if (role.copy != kNoEntry) {
            moves.outputs[role.copy] = chunk.output;
            moves.bytes[role.copy] = chunk.bytes;
        }
        return claim;
    }

    OX_FN bool claim(const Claim claim, u32 port) {
        const FifoEnd end = end_of(port, state.claimed[port]);
        FifoEnd::Label label = {op.signature, state.call, claim.bytes, claim.operand,
                                has_own_operands()};
        state.claimed[port] += claim.linked;
        if (claim.linked && !end.claim(label)) return false;
        if (claim.source != kNoEntry) block.common.operands[claim.source] = label.operand;
        return true;
    }
};

}  // namespace ox
