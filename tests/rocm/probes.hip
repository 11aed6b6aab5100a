// Each hand-over of the protocols on its own, so that its instructions can be read in order.
#include "platform_amd.h"

#include "prims/copy.h"
#include "prims/fifo.h"

#define OX_KERNEL extern "C" __attribute__((global)) void

using namespace ox;

template <class Use>
OX_FN void with_end(bool sending, Address inbox, Address outbox, Address flush, Use use) {
    BlockShared common = {};
    common.links[0].inbox = inbox;
    common.links[0].outbox = outbox;
    common.links[0].flush = flush;
    const Block block{{}, common, 0, {}};
    use(FifoEnd(block, kCollectives, 0, sending, 0));
}

OX_FN Address own_pack(Address base) { return base + sizeof(Pack) * Thread{}.id(); }

OX_FN void write_and_post(Address inbox, Address outbox, Address flush) {
    with_end(true, inbox, outbox, flush, [](const FifoEnd& end) OX_LAMBDA {
        store<Pack>(own_pack(end.slot()), Pack{});
        end.post();
    });
}

OX_KERNEL publish(Address inbox, Address outbox) { write_and_post(inbox, outbox, 0); }

OX_KERNEL publish_over_pcie(Address inbox, Address outbox, Address flush) {
    __builtin_assume(flush != 0);
    write_and_post(inbox, outbox, flush);
}

OX_KERNEL consume(Address inbox, Address outbox, Address output) {
    with_end(false, inbox, outbox, 0, [&](const FifoEnd& end) OX_LAMBDA {
        if (end.acquire(0)) store<Pack>(own_pack(output), load<Pack>(own_pack(end.slot())));
    });
}

// One wave posts for all, so a barrier must wait for every wave's stores and loads.
OX_KERNEL finish_writing(Address slot) {
    store<Pack>(own_pack(slot), Pack{});
    Thread{}.barrier();
}

OX_KERNEL finish_reading(Address slot, Address output) {
    const Pack pack = load<Pack>(own_pack(slot));
    Thread{}.barrier();
    store<Pack>(own_pack(output), pack);
}

// Each thread has a line from each of 8 peers, or to each.
OX_KERNEL poll_lines(Address inbox, Address output) {
    const Thread thread;
    const Address first = own_pack(inbox);
    __builtin_assume(first > 0 && first < u64(1) << 48);
    Address at[8];
    for (u32 peer = 0; peer < 8; ++peer) at[peer] = first + (peer << 20);
    Line lines[8];
    do thread.load_lines(at, lines);
    while (!lines[0].low);
    u64 sum = 0;
    for (const Line& line : lines) sum += line.low ^ line.high;
    store<u64>(own_pack(output), sum);
}

// The last line overwrites the first, which must be sent all the same.
OX_KERNEL send_lines(Address outbox, u64 word) {
    const Thread thread;
    const Address first = own_pack(outbox);
    for (u32 peer = 0; peer < 8; ++peer) thread.store_line(first + (peer % 7 << 20), {word, peer});
}

OX_KERNEL poll_word(Address word) {
    while (!Thread{}.load_relaxed(word)) Thread{}.pause(0);
}

// As when an LL buffer is wiped.
OX_KERNEL finish_sending(Address outbox) {
    Thread{}.store_line(own_pack(outbox), {});
    Thread{}.barrier();
}

OX_KERNEL copy(u32 copies, u32 slot_count, u32 longest) {
    __attribute__((shared)) Moves moves;
    Thread{}.barrier();
    // Opaque, or the compiler would see that nothing fills it.
    asm volatile("" : : "v"(&moves) : "memory");
    copy_all({}, moves, 0, copies, slot_count, longest);
}

OX_KERNEL arrive(Address output, Address word) {
    store_pack<kSoon>(own_pack(output), Pack{});
    Thread{}.add_release(word, 1);
}

OX_KERNEL halt(Address word) { store<u64>(word + 8, Thread{}.exchange_local(word, 1)); }

OX_KERNEL wave_size() {
    if (kWave != __builtin_amdgcn_wavefrontsize()) __builtin_trap();
}
