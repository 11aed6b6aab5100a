// Graphs, and the user objects that they keep alive.
#pragma once

#include <span>

#include "objects.h"
#include "streams.h"

namespace stand_in {

struct Node {
    enum Kind { kWork, kWait, kRecord } kind;
    Work work = {};
    // A graph does not keep its events alive.
    hipEvent_t event = nullptr;
    std::set<hipGraphNode_t> after = {};
};

struct UserObject;

struct Graph {
    ~Graph();

    hipGraphNode_t add(Node node, std::span<const hipGraphNode_t> after);
    Node& at(hipGraphNode_t node);

    // In the order of creation.
    std::map<hipGraphNode_t, Node> nodes;
    std::vector<std::shared_ptr<UserObject>> objects;
};

hipGraph_t new_graph();
std::shared_ptr<Graph> graph_at(hipGraph_t handle);
void destroy_graph(hipGraph_t handle);

}  // namespace stand_in
