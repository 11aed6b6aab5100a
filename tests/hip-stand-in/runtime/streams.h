// Streams and events.
#pragma once

#include <optional>
#include <thread>

#include "api.h"
#include "devices.h"

namespace stand_in {

struct Capture;

struct Stream {
    Stream(Device& device, bool is_blocking, int priority = 0);
    Stream(const Stream&) = delete;
    ~Stream();

    // Runs `work` after the stream's earlier commands and `after`, even during a capture.
    Ticket submit(Work work, Ticket after = {});

    Device& device;
    Queue& queue;
    // Whether it is ordered with the NULL stream.
    const bool is_blocking;
    bool is_null = false;
    Ticket latest;

    std::shared_ptr<Capture> capture;
    // What the next captured node will follow.
    std::vector<hipGraphNode_t> frontier;
};

struct Event {
    Device& device;
    bool has_timing;
    bool flushes_caches;
    Ticket ticket = {};
    // The graph that recorded it last, and the thread that replayed that.
    std::weak_ptr<void> graph = {};
    std::thread::id replaying_thread = {};
    bool was_on_a_stream = false;
    // Where it was last recorded, other than by a graph or with a kernel.
    std::weak_ptr<Stream> stream = {};
    // Set if that was in a capture that still lasts.
    std::weak_ptr<Capture> capture = {};
    std::vector<hipGraphNode_t> frontier = {};
};

std::shared_ptr<Stream> stream_at(hipStream_t handle);
std::shared_ptr<Event> event_at(hipEvent_t handle);

// Makes `event` stand for a command that has been submitted anyway, or for a node of a graph.
void bind_event(Event& event, Ticket ticket);

// Waits for all blocking streams of the current device, and holds up their later work meanwhile.
void run_on_null_stream();

// Submits `work`, or makes it a node if the stream is being captured.
Ticket enqueue(Stream& stream, Work work);

}  // namespace stand_in
