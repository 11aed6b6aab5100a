// The adapters: reliable connections over Unix datagram sockets, with retries and time-outs.

#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>
#include <utility>

#include "objects.h"

namespace {

constexpr uint32_t kPayload = 64 << 10, kNumbers = 1 << 24;
// More than any probe moves.
constexpr uint64_t kTraffic = 32 << 10;

enum class Kind { kRequest, kAcknowledge, kNotReady, kRefuse };

struct Header {
    Kind kind;
    ibv_wr_opcode opcode;
    uint32_t number, key, immediate, total, offset, bytes;
    uint64_t address;
    Gid destination;
    size_t network;
};

// The lock guards this too.
struct {
    Header header;
    char payload[kPayload];
} packet;

// Abstract, so that nothing is left behind, and named after the root, so that tests stay apart.
sockaddr_un address_of(const Pair& pair, uint32_t number) {
    sockaddr_un address{AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "oxccl-test-verbs/%zx/%x",
             std::hash<std::string>()(context_of(pair.context).where.root), number);
    return address;
}

void emit(Pair& pair, uint32_t payload) {
    Context& context = context_of(pair.context);
    auto source = context.gids.find(pair.set.ah_attr.grh.sgid_index);
    bool reply = packet.header.kind != Kind::kRequest;
    bool lost = context.loss == "acknowledgements" ? reply : !context.loss.empty();
    if (lost || !context.active || source == context.gids.end() || source->second != pair.source) {
        return;
    }
    std::ranges::copy(pair.set.ah_attr.grh.dgid.raw, packet.header.destination.begin());
    packet.header.network = context.network;
    sockaddr_un to = address_of(pair, pair.set.dest_qp_num);
    sendto(pair.socket, &packet, sizeof(Header) + payload, 0, reinterpret_cast<sockaddr*>(&to),
           sizeof to);
}

void complete(Pair& pair, uint64_t id, ibv_wc_status status, ibv_wc details = {}) {
    auto& queue = *static_cast<Completions*>(pair.send_cq);
    require(std::ssize(queue.entries) < queue.cqe, "the completion queue overflows");
    details.wr_id = id;
    details.status = status;
    details.qp_num = pair.qp_num;
    queue.entries.push_back(details);
    queue.any = true;
}

void end_send(Pair& pair, ibv_wc_status status) {
    const ibv_send_wr& request = pair.sends.front().request;
    bool reported = request.send_flags & IBV_SEND_SIGNALED || status != IBV_WC_SUCCESS;
    if (reported) complete(pair, request.wr_id, status);
    pair.unsignalled = reported ? 0 : pair.unsignalled + 1;
    pair.sends.pop_front();
    pair.bytes_sent = 0;
    if (status != IBV_WC_SUCCESS) enter_error(pair);
}

// Remote keys are odd.
Region* find(Pair& pair, uint32_t key, bool remote, uint64_t at, uint32_t bytes, unsigned access) {
    auto& regions = context_of(pair.context).regions;
    auto found = regions.find(key - remote);
    if (found == regions.end()) return nullptr;
    Region* region = found->second;
    bool inside = at >= region->iova && at + bytes <= region->iova + region->length;
    bool allowed = (region->access & access) == access && region->pd == pair.pd;
    return inside && allowed && (!remote || pair.set.qp_access_flags & access) ? region : nullptr;
}

char* place(const Region& region, uint64_t at) {
    return static_cast<char*>(region.addr) + (at - region.iova);
}

void tally(Region& region, uint64_t& total, uint32_t bytes, const std::string& what) {
    if (total < kTraffic && total + bytes >= kTraffic) {
        if (region.pd->handle > 0)
            journal(context_of(region.context), "in a later domain: " + region.kind);
        const char* order = region.access & IBV_ACCESS_RELAXED_ORDERING ? " relaxed" : " strict";
        std::string gpu = region.gpu < 0 ? "" : " gpu=" + std::to_string(region.gpu);
        journal(context_of(region.context), what + " " + region.kind + " offset=" +
                                                std::to_string(region.offset) + order + gpu);
    }
    total += bytes;
}

void store(Pair& pair, Region& region, uint64_t at, uint32_t bytes) {
    Context& context = context_of(pair.context);
    tally(region, region.written, bytes, "wrote");
    context.bytes_written += bytes;
    bool overtaken = context.reorders && packet.header.opcode == IBV_WR_RDMA_WRITE;
    if (region.kind == "host" && !overtaken) {
        memcpy(place(region, at), packet.payload, bytes);
    } else {
        context.posted.push_back(
            {&region, pair.qp_num, place(region, at), {packet.payload, bytes}});
    }
}

// A read of GPU memory pushes the strictly ordered writes before it, and each of those pushes all
// that came before it. Nothing else pushes a relaxed write.
void push_writes(Context& context) {
    auto strict = [](const PostedWrite& write) {
        return !(write.region->access & IBV_ACCESS_RELAXED_ORDERING);
    };
    auto& posted = context.posted;
    auto end = std::find_if(posted.rbegin(), posted.rend(), strict).base();
    std::for_each(posted.begin(), end, [](const PostedWrite& write) {
        write.bytes.copy(write.target, write.bytes.size());
    });
    posted.erase(posted.begin(), end);
}

// Acts on a new request, and leaves in the packet what the reply is to carry.
Kind serve(Pair& pair) {
    const Header& header = packet.header;
    if (header.opcode == IBV_WR_RDMA_READ) {
        Region* region =
            find(pair, header.key, true, header.address, header.total, IBV_ACCESS_REMOTE_READ);
        if (!region) return Kind::kRefuse;
        Context& context = context_of(pair.context);
        if (region->kind != "host" && context.flushes) push_writes(context);
        memcpy(packet.payload, place(*region, header.address), header.total);
        return Kind::kAcknowledge;
    }
    bool send = header.opcode == IBV_WR_SEND;
    bool completes =
        header.opcode != IBV_WR_RDMA_WRITE && header.offset + header.bytes == header.total;
    if (pair.receives.empty() && (completes || send)) return Kind::kNotReady;
    if (header.total) {
        ibv_sge target =
            send ? pair.receives.front().local : ibv_sge{header.address, header.total, header.key};
        Region* region = find(pair, target.lkey, !send, target.addr, target.length,
                              send ? IBV_ACCESS_LOCAL_WRITE : IBV_ACCESS_REMOTE_WRITE);
        if (!region || header.total > target.length) return Kind::kRefuse;
        store(pair, *region, target.addr + header.offset, header.bytes);
    }
    Context& context = context_of(pair.context);
    if (context.traces && !send && header.offset == 0) {
        journal(context, std::string(header.opcode == IBV_WR_RDMA_WRITE ? "plain " : "immediate ") +
                             std::to_string(header.total) + " " + std::to_string(pair.qp_num));
    }
    if (completes) {
        // A completion vouches for the earlier writes of its own pair, and of no other.
        land(context, [&](const PostedWrite& write) {
            return write.pair == pair.qp_num && write.region->kind == "host";
        });
        ibv_wc details{};
        details.opcode = send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM;
        details.byte_len = header.total;
        details.imm_data = header.immediate;
        complete(pair, pair.receives.front().id, IBV_WC_SUCCESS, details);
        pair.receives.pop_front();
    }
    return Kind::kAcknowledge;
}

void transmit(Pair& pair) {
    const auto& [request, local] = pair.sends.front();
    uint32_t offset = pair.bytes_sent, bytes = std::min(local.length - offset, kPayload);
    bool read = request.opcode == IBV_WR_RDMA_READ;
    bool write =
        request.opcode == IBV_WR_RDMA_WRITE || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    require(read ? bytes == local.length : write || request.opcode == IBV_WR_SEND,
            "long reads and other operations are not implemented");
    if (bytes && !read) {
        Region* region = find(pair, local.lkey, false, local.addr, local.length, 0);
        if (!region) return end_send(pair, IBV_WC_LOC_PROT_ERR);
        tally(*region, region->read, bytes, "read");
        context_of(pair.context).bytes_read += bytes;
        memcpy(packet.payload, place(*region, local.addr + offset), bytes);
    }
    const auto& remote = request.wr.rdma;
    packet.header = {Kind::kRequest,
                     request.opcode,
                     pair.set.sq_psn,
                     remote.rkey,
                     request.imm_data,
                     local.length,
                     offset,
                     bytes,
                     remote.remote_addr,
                     {},
                     0};
    pair.deadline = Clock::now() + std::chrono::nanoseconds(4096LL << pair.set.timeout);
    emit(pair, read ? 0 : bytes);
}

void on_request(Pair& pair) {
    Header& header = packet.header;
    bool repeat = (header.number + 1) % kNumbers == pair.set.rq_psn;
    bool read = header.opcode == IBV_WR_RDMA_READ;
    if (!repeat && header.number != pair.set.rq_psn) return;
    header.kind = repeat && !read ? Kind::kAcknowledge : serve(pair);
    if (header.kind == Kind::kAcknowledge) pair.set.rq_psn = (header.number + 1) % kNumbers;
    emit(pair, read ? header.total : 0);
    if (header.kind == Kind::kRefuse) enter_error(pair);
}

void on_reply(Pair& pair) {
    const Header& header = packet.header;
    if (pair.sends.empty() || header.number != pair.set.sq_psn) return;
    pair.retries = 0;
    if (header.kind == Kind::kRefuse) return end_send(pair, IBV_WC_REM_ACCESS_ERR);
    if (header.kind == Kind::kNotReady) {
        if (pair.set.rnr_retry != 7) return end_send(pair, IBV_WC_RNR_RETRY_EXC_ERR);
        pair.retries = -1;
        pair.deadline = Clock::now();
        return;
    }
    const ibv_sge& local = pair.sends.front().local;
    if (header.opcode == IBV_WR_RDMA_READ) {
        Region* region =
            find(pair, local.lkey, false, local.addr, local.length, IBV_ACCESS_LOCAL_WRITE);
        if (!region) return end_send(pair, IBV_WC_LOC_PROT_ERR);
        store(pair, *region, local.addr, local.length);
    }
    pair.set.sq_psn = (header.number + 1) % kNumbers;
    pair.bytes_sent += header.bytes;
    if (pair.bytes_sent == local.length) end_send(pair, IBV_WC_SUCCESS);
    if (!pair.sends.empty()) pair.bytes_sent ? transmit(pair) : begin_send(pair);
}

void receive(Pair& pair) {
    const Context& context = context_of(pair.context);
    auto ours = [](const auto& entry) { return entry.second == packet.header.destination; };
    while (recv(pair.socket, &packet, sizeof packet, 0) > 0) {
        bool ready = pair.state == IBV_QPS_RTR || pair.state == IBV_QPS_RTS;
        if (!ready || !context.active || std::ranges::none_of(context.gids, ours)) continue;
        if (packet.header.network != context.network) continue;
        packet.header.kind == Kind::kRequest ? on_request(pair) : on_reply(pair);
    }
}

void run(World& all) {
    for (std::array<epoll_event, 256> events;;) {
        int count = epoll_wait(all.poller, events.data(), events.size(), 5);
        std::lock_guard held(all.lock);
        for (int index = 0; index < count; ++index) {
            auto found = all.pairs.find(events[index].data.u32);
            if (found != all.pairs.end()) receive(*found->second);
        }
        if (read(all.watcher, packet.payload, kPayload) > 0) {
            for (Context* context : all.contexts) read_port(*context);
        }
        for (auto [number, pair] : all.pairs) {
            if (pair->sends.empty() || Clock::now() < pair->deadline) continue;
            pair->retries += !std::exchange(pair->delayed, false);
            pair->retries > pair->set.retry_cnt ? end_send(*pair, IBV_WC_RETRY_EXC_ERR)
                                                : transmit(*pair);
        }
    }
}

}  // namespace

World& world() {
    static World* all = [] {
        auto* made = new World();
        made->poller = epoll_create1(EPOLL_CLOEXEC);
        made->watcher = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
        std::thread(run, std::ref(*made)).detach();
        return made;
    }();
    return *all;
}

bool attach(Pair& pair) {
    pair.socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (pair.socket < 0) return false;
    for (std::random_device random;;) {
        pair.qp_num = random() % kNumbers;
        sockaddr_un address = address_of(pair, pair.qp_num);
        if (bind(pair.socket, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) break;
        require(errno == EADDRINUSE, "a Unix socket cannot be bound");
    }
    epoll_event event{EPOLLIN, {.u32 = pair.qp_num}};
    epoll_ctl(world().poller, EPOLL_CTL_ADD, pair.socket, &event);
    world().pairs[pair.qp_num] = &pair;
    return true;
}

void detach(Pair& pair) {
    epoll_ctl(world().poller, EPOLL_CTL_DEL, pair.socket, nullptr);
    close(pair.socket);
    world().pairs.erase(pair.qp_num);
}

void begin_send(Pair& pair) {
    static std::minstd_rand random;
    pair.delayed = context_of(pair.context).reorders && random() % 2;
    pair.deadline = Clock::now() + std::chrono::milliseconds(3);
    if (!pair.delayed) transmit(pair);
}

void enter_error(Pair& pair) {
    pair.state = IBV_QPS_ERR;
    for (const Send& send : pair.sends) complete(pair, send.request.wr_id, IBV_WC_WR_FLUSH_ERR);
    for (const Receive& receive : pair.receives) complete(pair, receive.id, IBV_WC_WR_FLUSH_ERR);
    pair.sends.clear();
    pair.receives.clear();
}
