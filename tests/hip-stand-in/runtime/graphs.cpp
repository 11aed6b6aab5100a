#include "graphs.h"

#include <algorithm>

#include "address_space.h"

namespace stand_in {

struct UserObject {
    ~UserObject() { defer(std::move(destroy)); }

    std::function<void()> destroy;
    // Those that the caller holds; graphs hold theirs by pointer.
    unsigned references;
};

namespace {

constexpr unsigned kNoDestructorSync = 1;
constexpr unsigned kMoveReferences = 1;

struct Executable {
    std::vector<Node> nodes;
    std::vector<std::shared_ptr<UserObject>> objects;
    Ticket latest_launch = {};
};

auto& graphs = Table<hipGraph_t, Graph>::make("graphs");
auto& executables = Table<hipGraphExec_t, Executable>::make("executable graphs");
auto& user_objects = Table<hipUserObject_t, UserObject>::make("user objects");
auto& graphs_by_node = *new std::map<hipGraphNode_t, Graph*>;

Graph& graph_of(hipGraphNode_t node) {
    require(graphs_by_node.contains(node), "it is not a live node");
    return *graphs_by_node.at(node);
}

Work& work_of(hipGraphNode_t handle) {
    Node& node = graph_of(handle).at(handle);
    require(node.kind == Node::kWork, "it is not a kernel's node");
    return node.work;
}

// Takes the newest node that is free to run, so that a missing edge shows as a wrong order.
std::vector<Node> in_running_order(const Graph& graph) {
    std::map<hipGraphNode_t, size_t> waits_for;
    std::multimap<hipGraphNode_t, hipGraphNode_t> followers;
    std::set<hipGraphNode_t> ready;
    for (const auto& [handle, node] : graph.nodes) {
        if ((waits_for[handle] = node.after.size()) == 0) ready.insert(handle);
        for (const hipGraphNode_t earlier : node.after) followers.emplace(earlier, handle);
    }
    std::vector<Node> order;
    while (!ready.empty()) {
        const hipGraphNode_t next = ready.extract(std::prev(ready.end())).value();
        order.push_back(graph.nodes.at(next));
        for (auto [edge, end] = followers.equal_range(next); edge != end; ++edge) {
            if (--waits_for[edge->second] == 0) ready.insert(edge->second);
        }
    }
    require(order.size() == graph.nodes.size(), "the graph has a cycle");
    return order;
}

void submit(Stream& stream, const Node& node) {
    switch (node.kind) {
        case Node::kWork:
            stream.submit(node.work);
            break;
        case Node::kWait:
            stream.submit({}, event_at(node.event)->ticket);
            break;
        case Node::kRecord:
            bind_event(*event_at(node.event), stream.submit({}));
            break;
    }
}

void release(hipUserObject_t handle, unsigned count) {
    const auto object = user_objects.at(handle);
    require(count > 0 && count <= object->references, "the caller has not that many references");
    if ((object->references -= count) == 0) user_objects.take(handle);
}

}  // namespace

hipGraphNode_t Graph::add(Node node, std::span<const hipGraphNode_t> after) {
    for (const hipGraphNode_t earlier : after) {
        at(earlier);
        require(node.after.insert(earlier).second, "a dependency is given twice");
    }
    const auto handle = nodes.emplace(hipGraphNode_t(new_handle()), std::move(node)).first->first;
    graphs_by_node[handle] = this;
    return handle;
}

Graph::~Graph() {
    for (const auto& [handle, node] : nodes) graphs_by_node.erase(handle);
}

Node& Graph::at(hipGraphNode_t node) {
    require(nodes.contains(node), "the node is not in this graph");
    return nodes.at(node);
}

hipGraph_t new_graph() { return graphs.add(std::make_shared<Graph>()); }

std::shared_ptr<Graph> graph_at(hipGraph_t handle) { return graphs.at(handle); }

void destroy_graph(hipGraph_t handle) { graphs.take(handle); }

}  // namespace stand_in

using namespace stand_in;

hipError_t hipGraphAddEventWaitNode(hipGraphNode_t* node, hipGraph_t graph,
                                    const hipGraphNode_t* after, size_t count, hipEvent_t event) {
    return serve([&] {
        event_at(event);
        *node = graph_at(graph)->add({Node::kWait, {}, event}, {after, count});
    });
}

hipError_t hipGraphAddEventRecordNode(hipGraphNode_t* node, hipGraph_t graph,
                                      const hipGraphNode_t* after, size_t count, hipEvent_t event) {
    return serve([&] {
        event_at(event);
        *node = graph_at(graph)->add({Node::kRecord, {}, event}, {after, count});
    });
}

hipError_t hipGraphAddDependencies(hipGraph_t handle, const hipGraphNode_t* from,
                                   const hipGraphNode_t* to, size_t count) {
    return serve([&] {
        const auto graph = graph_at(handle);
        for (size_t edge = 0; edge < count; ++edge) {
            require(&graph->at(from[edge]) != &graph->at(to[edge]), "the edge is a loop");
            require(graph->at(to[edge]).after.insert(from[edge]).second, "the edge exists");
        }
    });
}

hipError_t hipGraphRemoveDependencies(hipGraph_t graph, const hipGraphNode_t* from,
                                      const hipGraphNode_t* to, size_t count) {
    return serve([&] {
        for (size_t edge = 0; edge < count; ++edge) {
            require(graph_at(graph)->at(to[edge]).after.erase(from[edge]), "there is no such edge");
        }
    });
}

hipError_t hipGraphNodeGetDependencies(hipGraphNode_t node, hipGraphNode_t* nodes, size_t* count) {
    return serve([&] {
        const auto& after = graph_of(node).at(node).after;
        *count = nodes ? std::min(*count, after.size()) : after.size();
        if (nodes) std::copy_n(after.begin(), *count, nodes);
    });
}

// As in HIP, the result points into the node.
hipError_t hipGraphKernelNodeGetParams(hipGraphNode_t node, hipKernelNodeParams* parameters) {
    return serve([&] { (*parameters = {}).extra = &work_of(node); });
}

hipError_t hipGraphKernelNodeSetParams(hipGraphNode_t node, const hipKernelNodeParams* parameters) {
    return serve([&] { work_of(node) = *static_cast<Work*>(parameters->extra); });
}

// Its edges go with it. Streams and events that still name it are not told.
hipError_t hipGraphDestroyNode(hipGraphNode_t handle) {
    return serve([&] {
        Graph& graph = graph_of(handle);
        graph.nodes.erase(handle);
        graphs_by_node.erase(handle);
        for (auto& [other, node] : graph.nodes) node.after.erase(handle);
    });
}

StandInGraphShape standInGraphShape(hipGraph_t handle) {
    const std::lock_guard guard(big_lock);
    StandInGraphShape shape = {true, 0, 0};
    // In one chain no two nodes follow the same ones, and only the first follows none.
    std::set<std::set<hipGraphNode_t>> seen;
    for (const auto& [unused, node] : graph_at(handle)->nodes) {
        ++(node.kind == Node::kWork ? shape.work_nodes : shape.event_nodes);
        shape.is_linear &= node.after.size() <= 1 && seen.insert(node.after).second;
    }
    return shape;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t handle,
                                        uint64_t flags) {
    return serve([&] {
        require(flags <= 1, "bad flags");
        const auto graph = graph_at(handle);
        *executable =
            executables.add(std::make_shared<Executable>(in_running_order(*graph), graph->objects));
    });
}

// Like HIP, it keeps its own user objects, and takes none of the graph's.
hipError_t hipGraphExecUpdate(hipGraphExec_t handle, hipGraph_t graph, hipGraphNode_t* culprit,
                              int* outcome) {
    return serve([&] {
        const auto executable = executables.at(handle);
        std::vector<Node> nodes = in_running_order(*graph_at(graph));
        require(nodes.size() == executable->nodes.size(), "the graphs differ in shape");
        executable->nodes = std::move(nodes);
        *culprit = nullptr;
        *outcome = 0;
    });
}

hipError_t hipGraphLaunch(hipGraphExec_t handle, hipStream_t stream_handle) {
    return serve([&] {
        wait_for_frees();
        const auto executable = executables.at(handle);
        const auto stream = stream_at(stream_handle);
        require(!stream->capture, "it is being captured", hipErrorStreamCaptureUnsupported);
        stream->submit({}, executable->latest_launch);
        for (const Node& node : executable->nodes) {
            submit(*stream, node);
            if (node.kind != Node::kRecord) continue;
            event_at(node.event)->graph = executable;
            event_at(node.event)->replaying_thread = std::this_thread::get_id();
        }
        // A launch in flight keeps the user objects alive.
        executable->latest_launch = stream->submit([objects = executable->objects] {});
    });
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    return serve_release([&] { destroy_graph(graph); });
}

hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
    return serve_release([&] { executables.take(executable); });
}

hipError_t hipUserObjectCreate(hipUserObject_t* object, void* context, void (*destroy)(void*),
                               unsigned references, unsigned flags) {
    return serve([&] {
        require(destroy && references > 0 && flags == kNoDestructorSync, "bad arguments");
        *object =
            user_objects.add(std::make_shared<UserObject>([=] { destroy(context); }, references));
    });
}

hipError_t hipUserObjectRelease(hipUserObject_t object, unsigned count) {
    return serve_release([&] { release(object, count); });
}

hipError_t hipGraphRetainUserObject(hipGraph_t handle, hipUserObject_t object, unsigned count,
                                    unsigned flags) {
    return serve([&] {
        require(count > 0 && flags <= kMoveReferences, "bad arguments");
        const auto graph = graph_at(handle);
        const auto kept = user_objects.at(object);
        if (flags == kMoveReferences) release(object, count);
        graph->objects.push_back(kept);
    });
}
