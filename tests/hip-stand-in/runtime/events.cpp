#include "capture.h"
#include "objects.h"
#include "streams.h"

namespace stand_in {
namespace {

constexpr unsigned kBlockingSync = 1;

auto& events = Table<hipEvent_t, Event>::make("events");
std::atomic<long> costly_records = 0;

Ticket ticket_for_host(hipEvent_t handle) {
    const auto event = event_at(handle);
    if (const auto capture = event->capture.lock()) {
        capture->invalidate("the event was recorded in a capture", hipErrorCapturedEvent);
    }
    if (!event->graph.expired() && event->replaying_thread != std::this_thread::get_id() &&
        options().is_before(7, 15)) {
        crash("another thread may replay the graph that records this event, which takes no lock");
    }
    const auto source = event->stream.lock();
    if (source && source->capture && options().is_before(7, 13)) {
        source->capture->invalidate("the event's stream has since begun a capture",
                                    hipErrorCapturedEvent);
    }
    refuse_if_unsafe_for_capture();
    return event->ticket;
}

}  // namespace

std::shared_ptr<Event> event_at(hipEvent_t handle) { return events.at(handle); }

void bind_event(Event& event, Ticket ticket) {
    event.ticket = std::move(ticket);
    costly_records += event.flushes_caches;
    event.device.has_dirty_caches = !event.flushes_caches;
}

}  // namespace stand_in

using namespace stand_in;

long standInCostlyRecords() { return costly_records; }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
    return serve([&] {
        constexpr unsigned kKnown =
            kBlockingSync | hipEventDisableTiming | hipEventDisableSystemFence;
        require((flags & ~kKnown) == 0, "bad flags");
        const bool flushes = !(flags & hipEventDisableSystemFence);
        const bool has_timing = !(flags & hipEventDisableTiming);
        *event = events.add(std::make_shared<Event>(current_device(), has_timing, flushes));
    });
}

hipError_t hipEventDestroy(hipEvent_t event) {
    return serve_release([&] { events.take(event); });
}

hipError_t hipEventRecord(hipEvent_t event_handle, hipStream_t stream_handle) {
    return serve([&] {
        const auto event = event_at(event_handle);
        const auto stream = stream_at(stream_handle);
        if (stream->capture) {
            stream->capture->require_valid();
        } else {
            require(&event->device == &stream->device, "the event is of another device",
                    hipErrorInvalidHandle);
            event->ticket = stream->submit({});
            ++costly_records;
        }
        event->was_on_a_stream = true;
        event->stream = stream;
        event->capture = stream->capture;
        event->frontier = stream->frontier;
    });
}

hipError_t hipStreamWaitEvent(hipStream_t stream_handle, hipEvent_t event_handle, unsigned flags) {
    return serve([&] {
        require(flags == 0, "bad flags");
        const auto event = event_at(event_handle);
        const auto stream = stream_at(stream_handle);
        if (const auto capture = event->capture.lock()) {
            return join_capture(stream, capture, event->frontier);
        }
        // Unlike CUDA, HIP looks at what the event's stream does now.
        const auto source = event->stream.lock();
        // It takes the event for done if that stream is gone, though a graph may have recorded it.
        if (event->was_on_a_stream && !source) return;
        require(!source || !source->capture,
                "the event was recorded on a stream that has since begun a capture",
                hipErrorStreamCaptureIsolation);
        require(!stream->capture || !event->ticket, "the event is from outside the capture",
                hipErrorStreamCaptureIsolation);
        if (!is_done(event->ticket)) stream->submit({}, event->ticket);
    });
}

hipError_t hipEventQuery(hipEvent_t event) {
    return serve([&] { require(is_done(ticket_for_host(event)), "it is due", hipErrorNotReady); });
}

hipError_t hipEventSynchronize(hipEvent_t event) {
    return serve([&] { wait_for(ticket_for_host(event)); });
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
    return serve([&] {
        const auto time_of = [](hipEvent_t handle) {
            const auto event = event_at(handle);
            require(event->has_timing && event->ticket, "it has no time", hipErrorInvalidHandle);
            require(event->ticket->is_done, "it is due", hipErrorNotReady);
            return event->ticket->time;
        };
        using Milliseconds = std::chrono::duration<float, std::milli>;
        *milliseconds = Milliseconds(time_of(end) - time_of(start)).count();
    });
}
