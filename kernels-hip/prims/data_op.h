// What a block does with its moves, between two barriers.
#pragma once

#include "prims/block.h"
#include "prims/reduce.h"

namespace ox {

struct Job {
    ReducePhase phase;
    bool is_chained;
    // A copy has `targets` slots for each source, and a reduction has them for all together.
    u32 sources;
    u32 targets;
    // Which source of a reduction is this rank's input.
    u32 own;
    // No copy exceeds this.
    u32 longest;
};

// Inlined once for all callers, since it is most of the kernel's code.
OX_FN void carry_out(const Block& block, const Moves& moves, const Job& job, Reduction reduction,
                     const u8& widening) {
    const u64* operands = block.common.operands;
    if (job.phase != kFinish) reduction.divisor = 0;
    if (!OX_LIKELY(!job.is_chained)) {
        carry_on(block.thread, moves, job.own ? moves.sources[0] : 0, moves.sources[job.own],
                 operands[job.own], reduction, widening, job.phase == kFinish, job.targets);
    } else if (job.phase != kMove) {
        Reducer{block.thread, moves, operands, reduction, job.sources, job.own, job.targets}.run();
    } else {
        copy_all(block.thread, moves, job.sources, job.targets, job.longest);
    }
}

}  // namespace ox
