// A data op: the copies, or the reduction, that a whole block does between two barriers.
#pragma once

#include "prims/block.h"
#include "prims/reduce.h"

namespace ox {

struct DataOp {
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

// Call it in one place only: it is inlined, and is most of a kernel's code.
OX_FN void run_data_op(auto family, const Block& block, const Moves& moves, const DataOp& data_op,
                       Reduction reduction, const u8& widening) {
    if (data_op.phase != kFinish) reduction.divisor = 0;
    if ((family & kWithSchedule) && !OX_LIKELY(!data_op.is_chained)) {
        accumulate(family, block.thread, moves, data_op.own ? moves.sources[0] : 0,
                   moves.sources[data_op.own], moves.operands[data_op.own], reduction, widening,
                   data_op.phase == kFinish, data_op.targets);
    } else if (data_op.phase != kMove) {
        Reducer{block.thread, moves, reduction, data_op.sources, data_op.own, data_op.targets}.run(
            family);
    } else {
        copy_all(block.thread, moves, 0, data_op.sources, data_op.targets, data_op.longest);
    }
}

}  // namespace ox
