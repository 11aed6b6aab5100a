// The kernels that involve no peer.
#pragma once

#include "prims/red_op.h"

namespace ox {

struct NothingShared {};

// Adds the bias of ncclAllReduceWithBias to the result.
OX_FN void run(u32, Thread thread, NothingShared&, const AddArguments& arguments, u32 block) {
    const u64 gap = u64(arguments.blocks) * thread.count() * sizeof(Pack);
    for (u64 at = (u64(block) * thread.count() + thread.id()) * sizeof(Pack); at < arguments.bytes;
         at += gap) {
        const u32 bytes = u32(least<u64>(sizeof(Pack), arguments.bytes - at));
        Batch<4> batch = {{}, {arguments.one, arguments.one}, 2, true, true};
        load_clipped<4>(arguments.sum + at, bytes, batch.words[0]);
        load_clipped<4>(arguments.addend + at, bytes, batch.words[1]);
        Partial<4> sum = {};
        with_format(arguments.format, [&](auto format) OX_LAMBDA {
            reduce_batch(Sum<decltype(format)>{}, sum, batch, 0);
        });
        store_clipped<4>(arguments.sum + at, bytes, sum.words);
    }
}

// Writes its arguments to memory. Unlike a copy from the host, a graph can replay it on its own.
OX_FN void run(u32, Thread thread, NothingShared&, const StoreArguments& arguments, u32) {
    for (u32 word = thread.id(); word < arguments.count; word += thread.count()) {
        thread.store_relaxed(arguments.target + 8 * word, arguments.words[word]);
    }
    thread.fence();
}

// Carries an event, or holds a place in a graph.
OX_FN void run(u32, Thread, NothingShared&, const EmptyArguments&, u32) {}

}  // namespace ox
