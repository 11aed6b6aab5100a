#include "streams.h"

#include <algorithm>
#include <span>

#include "capture.h"
#include "objects.h"

namespace stand_in {
namespace {

constexpr uintptr_t kLegacyStream = 1;
constexpr uintptr_t kPerThreadStream = 2;

auto& streams = Table<hipStream_t, Stream>::make("streams");
auto& blocking_streams = *new std::set<Stream*>;

Queue& least_used_queue(Device& device, int priority) {
    const size_t count = options().queues, level = 1 + std::clamp(priority, -1, 1);
    const std::span queues(&device.queues[level * count], count);
    return *std::ranges::min_element(queues, {}, &Queue::streams);
}

// The streams that nobody creates, by device and by thread; the NULL stream has thread 0.
std::shared_ptr<Stream> implicit_stream(bool is_per_thread) {
    static auto& implicit = *new std::map<std::pair<int, uintptr_t>, std::shared_ptr<Stream>>;
    thread_local const uintptr_t thread = new_handle();
    auto& stream = implicit[{current_device().ordinal, is_per_thread ? thread : 0}];
    if (!stream) stream = std::make_shared<Stream>(current_device(), true);
    stream->is_null = !is_per_thread;
    return stream;
}

// What `stream` must follow because it, or the other, is the NULL stream.
std::vector<Ticket> implied_order(const Stream& stream) {
    std::vector<Ticket> tickets;
    if (!stream.is_blocking) return tickets;
    for (const Stream* other : blocking_streams) {
        if (&other->device != &stream.device || stream.is_null == other->is_null) continue;
        if (other->capture) {
            other->capture->invalidate("the NULL stream would join a capture",
                                       hipErrorStreamCaptureImplicit);
        }
        tickets.push_back(other->latest);
    }
    return tickets;
}

// All that a wait for the stream waits for.
std::vector<Ticket> outstanding(const Stream& stream) {
    if (stream.capture) stream.capture->invalidate("the stream is being captured");
    refuse_if_unsafe_for_capture();
    auto tickets = stream.is_null ? implied_order(stream) : std::vector<Ticket>();
    tickets.push_back(stream.latest);
    return tickets;
}

}  // namespace

Stream::Stream(Device& device, bool is_blocking, int priority)
    : device(device), queue(least_used_queue(device, priority)), is_blocking(is_blocking) {
    ++queue.streams;
    if (is_blocking) blocking_streams.insert(this);
}

Stream::~Stream() {
    --queue.streams;
    blocking_streams.erase(this);
}

Ticket Stream::submit(Work work, Ticket after) {
    std::vector<Ticket> tickets = implied_order(*this);
    tickets.push_back(std::move(after));
    return latest = queue.submit(std::move(tickets), std::move(work));
}

std::shared_ptr<Stream> stream_at(hipStream_t handle) {
    if (uintptr_t(handle) > kPerThreadStream) return streams.at(handle);
    return implicit_stream(uintptr_t(handle) > kLegacyStream);
}

void run_on_null_stream() {
    const auto null_stream = implicit_stream(false);
    std::vector<Ticket> tickets;
    for (const Stream* other : blocking_streams) {
        if (&other->device == &null_stream->device) tickets.push_back(other->latest);
    }
    wait_for(null_stream->latest = null_stream->queue.submit(std::move(tickets), {}));
}

Ticket enqueue(Stream& stream, Work work) {
    if (!stream.capture) return stream.submit(std::move(work));
    capture_work(stream, std::move(work));
    return {};
}

}  // namespace stand_in

using namespace stand_in;

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
    return serve([&] {
        require(flags <= hipStreamNonBlocking, "bad flags");
        *stream = streams.add(std::make_shared<Stream>(current_device(), flags == 0));
    });
}

hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority) {
    return serve([&] {
        require(flags <= hipStreamNonBlocking, "bad flags");
        *stream = streams.add(std::make_shared<Stream>(current_device(), flags == 0, priority));
    });
}

hipError_t standInEnqueueWait(hipStream_t stream, bool (*is_over)()) {
    return serve([&] {
        enqueue(*stream_at(stream), [=] {
            while (!is_over()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        });
    });
}

hipError_t hipStreamDestroy(hipStream_t handle) {
    return serve_release([&] {
        require(uintptr_t(handle) > kPerThreadStream, "it was not created", hipErrorInvalidHandle);
        const auto stream = streams.take(handle);
        if (stream->capture) crash("the stream is being captured");
        wait_for(stream->latest);
    });
}

hipError_t hipStreamSynchronize(hipStream_t handle) {
    return serve([&] {
        const auto stream = stream_at(handle);
        std::ranges::for_each(outstanding(*stream), wait_for);
        stream->device.has_dirty_caches = false;
    });
}

hipError_t hipStreamQuery(hipStream_t stream) {
    return serve([&] {
        require(std::ranges::all_of(outstanding(*stream_at(stream)), is_done), "it is busy",
                hipErrorNotReady);
    });
}
