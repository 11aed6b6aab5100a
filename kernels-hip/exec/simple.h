// The Simple protocol: runs a template or a schedule over FIFOs.
//
// Three waves share what must be done between two steps: the last posts the step before, the first
// claims the slots of this one, and the middle one sets up the next. In a long call the middle one
// also tries to claim the next step's slots. If it gets them all, the other waves go straight on to
// that step's data, and wait for no fence.
#pragma once

#include "exec/schedule.h"
#include "prims/channel_barrier.h"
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
constexpr Claim kNoClaim = {0, 0, kNoEntry, false};

// What the middle wave works out for a step, one step ahead.
struct StepSetup {
    DataOp data_op;
    bool exists;
    bool receives;
    // It holds the data op's number if that could not claim all its slots early.
    u32 late;
    Claim claims[2 * kMaxLinks];
};

struct SimpleState {
    Port ports[2 * kMaxLinks];
    // Each port's chunk count, for each of the three waves.
    u64 assigned[2 * kMaxLinks];
    u64 claimed[2 * kMaxLinks];
    u64 posted[2 * kMaxLinks];
    // A template's roles, by step and port. Hosts with more ports work them out for each chunk.
    Role roles[kMaxTemplateSteps][kPortsWithRoles];
    // By the parity of the data op, as the moves are.
    StepSetup setups[2];
    // By the data op's number. One is posted while the next but one is set up.
    u8 step_of[4];
    ScheduleHeader schedule;
    ScheduleStep steps[kMaxScheduleSteps];
    u64 operand;
    // The LL round in which the headers are exchanged.
    u64 round;
    u32 call;
    bool claims_early;
};

class Simple {
    // Progress is reported seldom, since the next fence waits for a write to the host.
    static constexpr u32 kChunksPerReport = 512;

    Block& block;
    Moves (&moves)[2];
    SimpleState& state;
    const CollectiveOp& op;
    const u32& channel;
    ChannelBlocks& blocks;
    StepOrder order;
    bool is_schedule = false;
    bool headers_due = false;
    bool waits = true;

public:
    OX_FN Simple(Block& block, Moves (&moves)[2], SimpleState& state, const CollectiveOp& op,
                 const u32& channel, ChannelBlocks& blocks)
        : block(block),
          moves(moves),
          state(state),
          op(op),
          channel(channel),
          blocks(blocks),
          order{op, state.schedule, state.steps, channel} {}

    // With no `schedule`, it runs the operation's template.
    OX_FN void start(const ScheduleHeader* schedule) {
        is_schedule = schedule;
        headers_due = has_headers();
        if (block.handles_header()) {
            const u64 operand = own_operand(op);
            const LlBuffer buffer(block, op.signature, channel);
            if (headers_due) buffer.send_headers(operand);
            if (op.access == kUnregistered) buffer.send_views(nullptr);
            if (block.reverse_id() == 0) {
                state.operand = operand;
                state.round = buffer.round();
                state.setups[0].late = state.setups[1].late = 0;
                // With one chunk or no lag, a step may need what the one before has only just
                // posted.
                const bool runs_ahead = op.lag || op.step_count == 1;
                state.claims_early = runs_ahead && !is_shared() && op.part_bytes > chunk_stride(op);
            }
        }
        schedule ? load_schedule(*schedule) : load_template();
        block.thread.barrier();
    }

    // Gets the slots of data op `number`, unless there is none. The first is set up here too.
    OX_FN bool prepare(u32 number) {
        const StepSetup& current = state.setups[number % 2];
        waits = true;
        for (u32 ahead = number ? 1 : 0;; ++ahead) {
            if (ahead && !current.exists) return false;
            if (block.id_from_middle() < ports()) set_up(number + ahead);
            if (ahead) break;
            block.thread.barrier();
        }
        waits = !state.claims_early || current.late == number;
        if (!waits) return true;
        // Headers are checked before any data is used. The first sends hide their latency.
        const bool checks = headers_due && current.receives;
        headers_due &= !checks;
        if (checks && !ll_buffer().check_headers()) return true;
        for (u32 port = block.thread.id(); port < ports(); port += block.thread.count()) {
            if (!claim<true>(number % 2, port)) break;
        }
        return true;
    }

    // Whether a sync() must follow `prepare`.
    OX_FN bool has_waited() const { return waits; }

    // For the data op after the one that is about to run. Each port's thread has set it up itself.
    OX_FN void claim_early(u32 number) {
        if (!state.claims_early) return;
        StepSetup& next = state.setups[number % 2];
        for (u32 port = block.id_from_middle(); port < ports(); port += block.thread.count()) {
            const bool needs_headers = headers_due && !is_sending(port) && next.claims[port].linked;
            if (needs_headers || !claim<false>(number % 2, port)) next.late = number;
        }
    }

    // Follows data op `number`.
    OX_FN void post(u32 number) {
        const ScheduleStep& step = state.steps[state.step_of[number % 4]];
        if (is_shared() && block.reverse_id() < ports()) {
            const ChannelBarrier barrier{block, blocks, channel};
            if (block.reverse_id() == 0) barrier.arrive();
            // Every block waits, since its next step may read what another has just written.
            if (!barrier.wait(number + 1) || follows()) return;
        }
        for (u32 port = block.reverse_id(); port < ports(); port += block.thread.count()) {
            const FifoEnd end = end_of(port, state.posted[port]);
            if (!has(is_sending(port) ? step.to : step.from, peer_of(port))) continue;
            end.post();
            if (!OX_LIKELY(++state.posted[port] % kChunksPerReport))
                block.report_progress(kCollectives, channel, state.posted[port]);
        }
    }

    OX_FN bool finish(const u64& launch) {
        // The counts may change only after a meeting, by which all the blocks have read them.
        if (is_shared() && !block.sync()) return false;
        if (follows()) return true;
        const bool headers_match = !headers_due || ll_buffer().check_headers();
        for (u32 port = block.thread.id(); headers_match && port < ports();
             port += block.thread.count()) {
            const FifoEnd end = end_of(port, state.claimed[port]);
            end.store_count();
            if (port >= block.ports() && end.sending && !end.drain(op.signature, launch)) break;
        }
        if (!block.sync()) return false;
        if (has_headers()) {
            ll_buffer().count_round();
            ll_buffer().clear_if_due();
        }
        return true;
    }

private:
    OX_FN bool is_shared() const { return is_schedule && blocks.count > 1; }
    // Whether another block of the channel writes the counters and headers.
    OX_FN bool follows() const { return is_schedule && blocks.index > 0; }

    // Channel 0 compares the call with the local ranks', and every channel does if it might be
    // direct.
    OX_FN bool has_headers() const { return (channel == 0 || op.access != kStaged) && !follows(); }
    OX_FN LlBuffer ll_buffer() const { return LlBuffer(block, op.signature, channel, state.round); }

    OX_FN void load_template() {
        const u32 ports = least(block.ports(), kPortsWithRoles);
        for (u32 item = block.id_from_middle(); item < op.step_count * ports;
             item += block.thread.count()) {
            const u32 index = item / ports;
            const u32 port = item - index * ports;
            const ScheduleStep step = expand(op.steps[index], op, block.geometry);
            if (port == 0) state.steps[index] = step;
            state.roles[index][port] = template_role(op, step, block.geometry.rank, port);
        }
        if (block.thread.id() == block.last_thread()) state.schedule = template_header(op);
        load_ports(nullptr, 0);
    }

    OX_FN void load_schedule(const ScheduleHeader& header) {
        const ScheduleStep* steps = (const ScheduleStep*)(&header + 1);
        const RemoteEnd* remote_ends =
            (const RemoteEnd*)(steps + header.variants * header.step_count);
        const u32 variant = variant_of(header, channel);
        const u32 words = header.step_count * sizeof(ScheduleStep) / 8;
        for (u32 word = block.reverse_id(); word < words; word += block.thread.count()) {
            ((u64*)state.steps)[word] = ((const u64*)steps)[variant * words + word];
        }
        if (block.thread.id() == block.last_thread()) state.schedule = header_for(header, channel);
        load_ports(remote_ends, header.remote_links);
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
            state.assigned[number] = state.claimed[number] = state.posted[number] =
                is_used ? FifoEnd(block, kCollectives, channel, port, 0).stored_count() : 0;
        }
    }

    // A schedule's remote links are numbered after the local ones.
    OX_FN u32 ports() const {
        return block.ports() + (is_schedule ? 2 * state.schedule.remote_links : 0);
    }
    OX_FN FifoEnd end_of(u32 port, u64 count) const {
        return FifoEnd(block, kCollectives, channel, state.ports[port], count);
    }

    // Whether only its sender knows a chunk's operand.
    OX_FN bool has_own_operands() const {
        return op.reduction.operand != kCommon || (is_schedule && op.reduction.op == kSum);
    }

    OX_FN void set_up(u32 number) {
        const u32 parity = number % 2;
        StepSetup& setup = state.setups[parity];
        u32 index = 0;
        Item item = {};
        const bool exists = order.advance(index, item, is_schedule);
        const ScheduleStep& step = state.steps[index];
        const Slice slice = is_schedule ? Slice(step, blocks.index, blocks.count) : Slice(op);
        if (block.id_from_middle() == 0) {
            // A rank may have no steps at all.
            if (exists) setup.data_op = data_op_of(step, slice.bytes);
            state.step_of[number % 4] = index;
            setup.exists = exists;
            setup.receives = step.from;
        }
        for (u32 port = block.id_from_middle(); port < ports(); port += block.thread.count()) {
            setup.claims[port] = kNoClaim;
            if (!exists) continue;
            const u32 rank = block.geometry.rank;
            const Role role =
                is_schedule
                    ? ScheduleTurn{op, state.schedule, step, block.geometry, item}.role(port)
                : OX_LIKELY(block.ports() <= kPortsWithRoles) ? state.roles[index][port]
                                                              : template_role(op, step, rank, port);
            const Chunk chunk(role.part, is_schedule ? slice.start : item.offset, slice.bytes);
            const Address slot = end_of(port, state.assigned[port]).slot() + slice.start;
            fill_moves(moves[parity], role, chunk, slot, is_sending(port));
            setup.claims[port] = claim_for(step, role, is_sending(port));
            state.assigned[port] += role.linked;
        }
    }

    OX_FN Claim claim_for(const ScheduleStep& step, const Role& role, bool sending) const {
        const bool merged = step.input_is_merged || (sending && step.phase != kMove);
        // Only a remote link, and so only a schedule, needs the length.
        const u32 bytes = is_schedule ? u32(role.part.length) : 0;
        const bool wide = step.shape == kChained && step.phase == kMerge;
        return {merged ? state.schedule.merged_operand : state.operand,
                wide ? (bytes + 7 & ~7u) * state.schedule.widening : bytes, role.source,
                role.linked};
    }

    // Does nothing if the port has its slot already.
    template <bool Waits>
    OX_FN bool claim(u32 parity, u32 port) {
        StepSetup& setup = state.setups[parity];
        const Claim claim = setup.claims[port];
        const FifoEnd end = end_of(port, state.claimed[port]);
        FifoEnd::Label label = {op.signature, state.call, claim.bytes, claim.operand,
                                has_own_operands()};
        if (claim.linked && !(Waits ? end.claim(label, !follows()) : end.try_claim(label)))
            return false;
        state.claimed[port] += claim.linked;
        if (claim.source != kNoEntry) moves[parity].operands[claim.source] = label.operand;
        setup.claims[port] = kNoClaim;
        return true;
    }
};

}  // namespace ox
