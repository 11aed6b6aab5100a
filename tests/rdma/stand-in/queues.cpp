// Completion queues and queue pairs, with the limits and transitions that the specification gives.

#include <algorithm>
#include <thread>

#include "objects.h"

namespace {

Completions& queue_of(const ibv_qp* pair) { return *static_cast<Completions*>(pair->send_cq); }

template <typename Request>
ibv_sge only_entry(const Request& request) {
    require(request.num_sge <= 1, "lists of entries are not implemented");
    require(!request.num_sge || request.sg_list->length, "an entry of no bytes may mean 2 GiB");
    return request.num_sge ? *request.sg_list : ibv_sge{};
}

// Waits much longer than a kernel does, so that a test can see what else goes on meanwhile.
bool find_neighbour(Context& context, std::unique_lock<std::mutex>& held) {
    if (context.loss != "neighbours") return true;
    journal(context, "awaits a neighbour");
    for (int tries = 0; tries < 2000 && context.loss == "neighbours"; ++tries) {
        held.unlock();
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
        held.lock();
    }
    journal(context, "gives up");
    return false;
}

int to_ready_to_receive(Pair& pair, const ibv_qp_attr& asked) {
    const auto& gids = context_of(pair.context).gids;
    auto source = gids.find(asked.ah_attr.grh.sgid_index);
    bool addressed = asked.ah_attr.is_global || asked.ah_attr.dlid;
    if (source == gids.end() || !addressed || asked.ah_attr.port_num != 1) return EINVAL;
    pair.source = source->second;
    pair.set.ah_attr = asked.ah_attr;
    pair.set.dest_qp_num = asked.dest_qp_num;
    pair.set.rq_psn = asked.rq_psn;
    // As on mlx5, the options are reduced by this transition and not before.
    if (pair.asked_ece) pair.ece.options &= *pair.asked_ece;
    return 0;
}

void to_ready_to_send(Pair& pair, const ibv_qp_attr& asked) {
    pair.set.sq_psn = asked.sq_psn;
    pair.set.timeout = asked.timeout;
    pair.set.retry_cnt = asked.retry_cnt;
    pair.set.rnr_retry = asked.rnr_retry;
    const ibv_ah_attr& path = pair.set.ah_attr;
    char line[128];
    snprintf(line, sizeof line,
             "route global=%d gid=%d lid=%d tc=%d sl=%d pkey=%d timeout=%d retries=%d",
             path.is_global, path.grh.sgid_index, path.dlid, path.grh.traffic_class, path.sl,
             pair.set.pkey_index, asked.timeout, asked.retry_cnt);
    journal(context_of(pair.context), line);
    if (pair.asked_ece)
        journal(context_of(pair.context), "ece=" + std::to_string(pair.ece.options));
}

}  // namespace

int poll_completions(ibv_cq* handle, int room, ibv_wc* completions) {
    auto& queue = *static_cast<Completions*>(handle);
    if (!queue.any) return 0;
    std::lock_guard held(world().lock);
    int count = std::min(room, static_cast<int>(queue.entries.size()));
    std::copy_n(queue.entries.begin(), count, completions);
    queue.entries.erase(queue.entries.begin(), queue.entries.begin() + count);
    queue.any = !queue.entries.empty();
    return count;
}

int post_sends(ibv_qp* handle, ibv_send_wr* request, ibv_send_wr**) {
    std::lock_guard held(world().lock);
    auto& pair = *static_cast<Pair*>(handle);
    if (pair.state != IBV_QPS_RTS && pair.state != IBV_QPS_ERR) return EINVAL;
    bool idle = pair.sends.empty();
    for (; request; request = request->next) {
        require(pair.sends.size() + pair.unsignalled < pair.limits.max_send_wr,
                "the send queue overflows");
        require(!(request->send_flags & ~IBV_SEND_SIGNALED), "other flags are not implemented");
        pair.sends.push_back({*request, only_entry(*request)});
    }
    if (pair.state == IBV_QPS_ERR) {
        enter_error(pair);
    } else if (idle) {
        begin_send(pair);
    }
    return 0;
}

int post_receives(ibv_qp* handle, ibv_recv_wr* request, ibv_recv_wr**) {
    std::lock_guard held(world().lock);
    auto& pair = *static_cast<Pair*>(handle);
    require(pair.state != IBV_QPS_RESET, "a receive needs an initialised pair");
    require(!request->next, "lists of receives are not implemented");
    require(pair.receives.size() < pair.limits.max_recv_wr, "the receive queue overflows");
    pair.receives.push_back({request->wr_id, only_entry(*request)});
    if (pair.state == IBV_QPS_ERR) enter_error(pair);
    return 0;
}

extern "C" {

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void*, ibv_comp_channel*, int) {
    std::lock_guard held(world().lock);
    auto* queue = new Completions();
    queue->context = context;
    queue->cqe = entries;
    ++context_of(context).children;
    ++world().objects;
    return queue;
}

int ibv_destroy_cq(ibv_cq* handle) {
    std::lock_guard held(world().lock);
    auto* queue = static_cast<Completions*>(handle);
    require(queue->pairs == 0, "a completion queue is destroyed after its pairs");
    --context_of(queue->context).children;
    --world().objects;
    delete queue;
    return 0;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* asked) {
    std::lock_guard held(world().lock);
    require(asked->qp_type == IBV_QPT_RC && asked->send_cq == asked->recv_cq && !asked->srq,
            "only reliable pairs with one completion queue are implemented");
    require(asked->send_cq->context == domain->context, "a pair and its queue share a device");
    auto* pair = new Pair();
    pair->context = domain->context;
    pair->pd = domain;
    pair->send_cq = asked->send_cq;
    pair->limits = asked->cap;
    const Context& context = context_of(pair->context);
    pair->ece = context.ece;
    if (context.pipelines) journal(context, "pipelines=" + std::to_string(context.pipelines));
    if (!attach(*pair)) {
        delete pair;
        return nullptr;
    }
    ++queue_of(pair).pairs;
    ++world().objects;
    return pair;
}

int ibv_modify_qp(ibv_qp* handle, ibv_qp_attr* asked, int mask) {
    std::unique_lock held(world().lock);
    auto& pair = *static_cast<Pair*>(handle);
    auto step = [&](ibv_qp_state from, int needed) {
        require(pair.state == from && mask == (needed | IBV_QP_STATE), "a transition is invalid");
    };
    switch (asked->qp_state) {
        case IBV_QPS_INIT:
            step(IBV_QPS_RESET, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
            pair.set = *asked;
            break;
        case IBV_QPS_RTR:
            step(IBV_QPS_INIT, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                   IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
            if (!find_neighbour(context_of(pair.context), held)) return ETIMEDOUT;
            if (int error = to_ready_to_receive(pair, *asked)) return error;
            break;
        case IBV_QPS_RTS:
            step(IBV_QPS_RTR, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                  IBV_QP_MAX_QP_RD_ATOMIC);
            to_ready_to_send(pair, *asked);
            break;
        default:
            require(asked->qp_state == IBV_QPS_ERR, "other states are not implemented");
            enter_error(pair);
    }
    pair.state = asked->qp_state;
    return 0;
}

int ibv_query_ece(ibv_qp* handle, ibv_ece* ece) {
    std::lock_guard held(world().lock);
    *ece = static_cast<Pair*>(handle)->ece;
    return ece->vendor_id ? 0 : EOPNOTSUPP;
}

int ibv_set_ece(ibv_qp* handle, ibv_ece* ece) {
    std::lock_guard held(world().lock);
    auto& pair = *static_cast<Pair*>(handle);
    require(pair.state < IBV_QPS_RTR, "ECE is set before the pair is connected");
    if (!pair.ece.vendor_id) return EOPNOTSUPP;
    if (ece->vendor_id != pair.ece.vendor_id) return EINVAL;
    // As on mlx5, a card without ECE answers the query, and no options is the state at creation.
    if (!context_of(pair.context).ece.options) return EOPNOTSUPP;
    pair.asked_ece = ece->options ? std::optional(ece->options) : std::nullopt;
    return 0;
}

int ibv_destroy_qp(ibv_qp* handle) {
    std::lock_guard held(world().lock);
    auto* pair = static_cast<Pair*>(handle);
    // As in real providers, completions that were not polled go with it.
    std::erase_if(queue_of(pair).entries, [&](ibv_wc& it) { return it.qp_num == pair->qp_num; });
    land(context_of(pair->context), [&](const PostedWrite& it) { return it.pair == pair->qp_num; });
    detach(*pair);
    --queue_of(pair).pairs;
    --world().objects;
    delete pair;
    return 0;
}
}
