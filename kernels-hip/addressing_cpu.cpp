// The kernels' addressing, for the verifier in src/algo/verifier/. Each function tells which bytes
// one step moves from where to where, and moves nothing.
#include "platform_cpu.h"

#include "exec/direct.h"
#include "exec/ll.h"
#include "exec/one_shot.h"
#include "exec/rails.h"
#include "exec/schedule.h"

namespace ox {

// One channel of one rank, and the step that it was last asked for.
struct StepTrace {
    const CollectiveOp& op;
    const Geometry& geometry;
    u32 channel;
    u32 tick;
    u32 next;
    u32 stage;
    ReducePhase phase;
    bool is_chained;
    bool input_is_merged;
    // Is given each reduction or copy of the step. As in the kernels, a source of 0 gives zeros,
    // and a target of 0 is skipped.
    void (*add)(void* moves, u32 bytes, const Address* sources, u32 source_count,
                const Address* slots, u32 slot_count, Address output);
    void* moves;

    // Stands for the next slot of a link, or for its LL buffer.
    static Address link(u32 number) { return number + 1; }

    void copy(u32 bytes, Address source, Address slot, Address output) const {
        add(moves, bytes, &source, 1, &slot, 1, output);
    }

    // Reads the tables as prims/data_op.h does.
    void add_all(const Moves& all, u32 sources, u32 targets) const {
        if (phase != kMove)
            return add(moves, all.bytes[0], all.sources, sources, all.slots, targets,
                       all.outputs[0]);
        for (u32 i = 0; i < sources; ++i)
            add(moves, all.bytes[i], all.sources + i, 1, all.slots + i * targets, targets,
                all.outputs[i]);
    }
};

template <bool IsAllReduce>
void trace_one_shot(StepTrace& trace, const Pattern& pattern) {
    const OneShotChunk<IsAllReduce> chunk(trace.op, pattern, trace.geometry, trace.channel);
    const u32 own = trace.geometry.rank;
    const bool sums = trace.stage == 1 && chunk.sums() && (IsAllReduce || pattern.from);
    Address sources[kMaxLinks];
    for (u32 rank = 0; rank < trace.geometry.ranks; ++rank) {
        sources[rank] = chunk.comes_from(rank) && rank != own ? trace.link(rank)
                        : chunk.goes_to(own)                  ? chunk.input_for(own)
                                                              : 0;
        if (trace.stage == 0 && chunk.goes_to(rank) && rank != own)
            trace.copy(chunk.bytes, chunk.input_for(rank), trace.link(rank), 0);
        if (trace.stage == 1 && !sums && chunk.comes_from(rank))
            trace.copy(chunk.bytes, sources[rank], 0, chunk.output_for(rank, 0));
    }
    trace.phase = sums ? kFinish : kMove;
    if (sums)
        trace.add(trace.moves, chunk.bytes, sources, trace.geometry.ranks, sources, 0,
                  chunk.output_for(0, 0));
}

// Those that return a bool return false when the channel has no more steps.
extern "C" {

// Writes the template as the schedule that the Simple protocol makes of it.
void oxccl_expand_template(const CollectiveOp& op, const Geometry& geometry, ScheduleHeader& header,
                           ScheduleStep* steps) {
    header = template_header(op);
    for (u32 i = 0; i < op.step_count; ++i) steps[i] = expand(op.steps[i], op, geometry);
}

bool oxccl_trace_simple(StepTrace& trace, ScheduleHeader header, const ScheduleStep* steps) {
    const CollectiveOp& op = trace.op;
    const Geometry& geometry = trace.geometry;
    const bool is_schedule = op.step_count == 0;
    steps += variant_of(header, trace.channel) * header.step_count;
    header = header_for(header, trace.channel);
    StepOrder order{op, header, steps, trace.channel, trace.tick, trace.next};
    u32 index;
    Item item;
    if (!order.advance(index, item, is_schedule)) return false;
    const ScheduleStep& step = steps[index];
    const Slice slice = is_schedule ? Slice(step, 0, 1) : Slice(op);
    Moves moves = {};
    for (u32 port = 0; port < 2 * (geometry.ranks + header.remote_links); ++port) {
        const Role role = is_schedule ? ScheduleTurn{op, header, step, geometry, item}.role(port)
                                      : template_role(op, step, geometry.rank, port);
        const Chunk chunk(role.part, is_schedule ? 0 : item.offset, slice.bytes);
        fill_moves(moves, role, chunk, trace.link(peer_of(port)), is_sending(port));
    }
    const auto data_op = data_op_of(step, slice.bytes);
    trace.tick = order.tick;
    trace.next = order.next;
    trace.phase = data_op.phase;
    trace.is_chained = data_op.is_chained;
    trace.input_is_merged = step.input_is_merged;
    trace.add_all(moves, data_op.sources, data_op.targets);
    return true;
}

bool oxccl_trace_ll(StepTrace& trace, u32 number) {
    const CollectiveOp& op = trace.op;
    const Geometry& geometry = trace.geometry;
    const u64 offset =
        chunk_offset(op, trace.channel, 0) + number / op.step_count * chunk_stride(op);
    if (!has_chunk_at(op, offset)) return false;
    const TemplateStep step = op.steps[number % op.step_count];
    const Chunk own = ll_chunk(op, step, geometry, geometry.rank, offset);
    Address sources[kMaxLinks], targets[kMaxLinks];
    u32 source_count = 0, target_count = 0;
    for (u32 rank = 0; rank < geometry.ranks; ++rank) {
        const Address link = trace.link(rank);
        if (has(ll_sources(op, step, geometry), rank))
            sources[source_count++] = rank == geometry.rank ? own.input : link;
        if (has(peers_in(step.to, op, geometry), rank)) targets[target_count++] = link;
        if (step.shape == kFused || !has(peers_in(step.from | step.to, op, geometry), rank))
            continue;
        const Chunk chunk = ll_chunk(op, step, geometry, rank, offset);
        trace.copy(chunk.bytes, step.from ? link : chunk.input, step.to ? link : 0, chunk.output);
    }
    trace.stage = step.stage;
    trace.phase = reduces(op, step) ? kFinish : kMove;
    if (step.shape == kFused)
        trace.add(trace.moves, own.bytes, sources, source_count, targets, target_count, own.output);
    return true;
}

// Stage 0 sends, and stage 1 receives.
bool oxccl_trace_one_shot(StepTrace& trace, const Pattern& pattern, u32 stage) {
    if (stage > 1) return false;
    trace.stage = stage;
    pattern.shortcut == kAllReduceShortcut ? trace_one_shot<true>(trace, pattern)
                                           : trace_one_shot<false>(trace, pattern);
    return true;
}

// `relays` has, for each rank, the slots of its FIFO to the root, channel after channel.
bool oxccl_trace_direct(StepTrace& trace, const View* views, const Address* relays, u32 number) {
    const CollectiveOp& op = trace.op;
    const Geometry& geometry = trace.geometry;
    const DirectItem item = direct_item(op, number);
    const u64 offset = chunk_offset(op, trace.channel, item.chunk);
    if (!has_chunk_at(op, offset)) return false;
    const u32 fifo_bytes = kSlots * geometry.slot_bytes[kCollectives];
    const auto inbox = [&](u32 rank) {
        return relays[rank] + trace.channel * fifo_bytes + relay_offset(fifo_bytes, item.chunk);
    };
    const auto outbox = [&](u32 rank) { return rank == op.root ? inbox(geometry.rank) : 0; };
    const TemplateStep step = op.steps[item.stage];
    Moves moves = {};
    for (u32 peer = 0; peer < geometry.ranks; ++peer)
        fill_direct_moves(moves, op, step, geometry, views, offset, peer, inbox, outbox);
    const auto data_op = direct_data_op(op, step, geometry);
    trace.stage = item.stage;
    trace.phase = data_op.phase;
    trace.add_all(moves, data_op.sources, data_op.targets);
    return true;
}

// `slots` has the address of each link's slot: first the local ranks, then the channel's hosts.
bool oxccl_trace_rails(StepTrace& trace, ScheduleHeader header, const Address* slots, u32 phase) {
    const RailLayout layout{trace.op, header, trace.geometry, trace.channel};
    for (u32 index = 0; phase < kRailPhases && index < layout.hosts(); ++index) {
        for (u32 rank = 0; rank < trace.geometry.ranks; ++rank) {
            const auto [source, target] = layout.move(RailPhase(phase), rank, index, slots);
            if (source) trace.copy(u32(trace.op.part_bytes), source, 0, target);
        }
    }
    return phase < kRailPhases;
}

u32 oxccl_bookkeeper(u32 threads, u32 wave) {
    return threads - 1 - bookkeeper_from_end(threads, wave);
}

// Where a channel's control blocks, its collectives' slots and its sends' slots lie in an inbox.
void oxccl_channel_layout(const Geometry& geometry, u32 channel, u64 (&at)[3]) {
    BlockShared common;
    const Block block{{}, common, 0, geometry};
    at[0] = block.channel_at(channel);
    at[1] = block.fifo_at(kCollectives, channel);
    at[2] = block.fifo_at(kP2p, channel);
}
}

}  // namespace ox
