// Shows whether a running kernel sees what its peers write. A copy or a later kernel would see it
// even where this one goes on reading a stale cache.
//
// Each side reads, greets, and answers the other's greeting, so an answer always arrives in a line
// that has been read before. A side that tires of waiting says so, and polls for as long again.
// Whatever its peer sent before hearing that must therefore have been seen.
#pragma once

#include "abi.h"
#include "prims/access.h"

namespace ox {

struct ProbeShared {
    ProbeResult results[kMaxLinks];
    u32 stages[kMaxLinks];
};

// Polls one link, and sends its next stage. Returns whether there is nothing more to learn.
OX_FN bool probe_link(Thread thread, const ProbeLink& link, u32 spins, ProbeResult& result,
                      u32& stage) {
    Line lines[1];
    thread.load_lines({link.inbox}, lines);
    const Line& line = lines[0];
    result.word = line.low;
    result.received = line.high >> 32 == link.attempt ? u32(line.high) : kSilent;
    if (result.received != kLeaving && stage != kLeaving) result.sent = stage;
    const bool is_lost = line.low != link.incoming_word;
    if (stage >= kAnswer && (is_lost || result.received >= kAnswer)) return true;

    const u32 patience = link.patience * kSpinsPerCheck;
    const bool answers = stage != kSilent && result.received != kSilent;
    const u32 next = spins >= patience || is_lost ? kLeaving : answers ? kAnswer : kHello;
    if (next > stage) {
        stage = next;
        thread.store_line(link.outbox, {link.outgoing_word, u64(link.attempt) << 32 | stage});
    }
    return spins >= 2 * patience;
}

OX_FN void run(u32, Thread thread, ProbeShared& shared, const ProbeArguments& arguments, u32) {
    if (thread.id() != 0) return;
    for (u32 link = 0; link < arguments.count; ++link) {
        shared.results[link] = {};
        shared.stages[link] = kSilent;
    }
    for (u32 spins = 0;; ++spins) {
        bool is_done = true;
        for (u32 link = 0; link < arguments.count; ++link) {
            is_done &= probe_link(thread, arguments.links[link], spins, shared.results[link],
                                  shared.stages[link]);
        }
        if (is_done) break;
        thread.pause(spins);
    }
    for (u32 link = 0; link < arguments.count; ++link) {
        const ProbeResult& result = shared.results[link];
        const Address at = arguments.results + link * sizeof result;
        store<u64>(at, result.word);
        store<u64>(at + 8, u64(result.sent) << 32 | result.received);
    }
}

}  // namespace ox
