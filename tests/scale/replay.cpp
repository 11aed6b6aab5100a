// Replays a trace of one call in SimGrid, on a two-level fat tree with one rank a host.
//
//     replay HOSTS LEAF_HOSTS UPLINKS BYTES_A_US LEAF_US SPINE_US STEP_US TICK_US < TRACE
//
// It prints the call's microseconds, the bytes sent, and those of them that crossed the spine.
//
// A trace is words. `channel RANK NUMBER` begins a sequence of steps, and `step TIMES` a step that
// is taken so many times. `from PEER` and `to PEER BYTES` name its chunks. A link joins two ranks'
// channels of one number.
//
// A trace of rank 0 alone stands for a call in which each rank r does with r ^ p what rank 0 does
// with p. All ranks are then in the same state at every moment, so what rank 0 sends to p comes
// back to it as if from p, through its share of the uplinks.
#include <simgrid/kernel/Timer.hpp>
#include <simgrid/s4u.hpp>

#include <cmath>
#include <deque>
#include <iostream>
#include <map>
#include <string>
#include <tuple>
#include <vector>

namespace {

namespace s4u = simgrid::s4u;

// At each end of a link.
constexpr int kSlots = 4;
// What the wire adds to a message.
constexpr long kFramingBytes = 64;

// SimGrid's second stands for a microsecond.
struct Parameters {
    int hosts, leaf_hosts, uplinks;
    double rate, leaf_trip, spine_trip, step;
    // Events closer than this count as one, which saves SimGrid from sharing out the rates again.
    double tick;
} given;

struct Channel;

struct Link {
    Channel *sender = nullptr, *receiver = nullptr;
    s4u::Host *source = nullptr, *destination = nullptr;
    bool crosses_spine = false;
    // The sender's free slots, the receives that it knows to be posted, and the chunks that wait.
    int free_slots = kSlots, receives = kSlots, arrived = 0;
    // A connection carries one message at a time.
    std::deque<long> posted;
    s4u::CommPtr flow;

    double trip() const { return crosses_spine ? given.spine_trip : given.leaf_trip; }
};

struct Step {
    long times;
    std::vector<Link*> sources;
    std::vector<std::pair<Link*, long>> targets;
};

struct Channel {
    int rank, number;
    std::deque<Step> steps;
    bool is_busy = false;
};

std::deque<Channel> channels;
// By channel number, sender and receiver.
std::map<std::tuple<int, int, int>, Link> links;
double last_event, sent_bytes, spine_bytes;

[[noreturn]] void fail(const char* why) {
    std::cerr << "replay: " << why << '\n';
    std::exit(1);
}

template <class Action>
void after(double delay, Action action) {
    const double now = s4u::Engine::get_clock();
    const double due = std::max(now, std::round((now + delay) / given.tick) * given.tick);
    simgrid::kernel::timer::Timer::set(due, action);
}

void transmit(Link& link) {
    if (link.flow || link.posted.empty() || link.receives == 0) return;
    const long bytes = link.posted.front();
    link.posted.pop_front();
    --link.receives;
    sent_bytes += bytes;
    spine_bytes += link.crosses_spine ? bytes : 0;
    link.flow = s4u::Comm::sendto_async(link.source, link.destination, bytes + kFramingBytes);
    link.flow->set_data(&link);
}

void advance(Channel& channel);

void end_step(Channel& channel) {
    Step& step = channel.steps.front();
    for (Link* link : step.sources) {
        --link->arrived;
        after(link->trip(), [link] { ++link->receives, transmit(*link); });
    }
    for (auto [link, bytes] : step.targets) {
        --link->free_slots;
        link->posted.push_back(bytes);
        transmit(*link);
    }
    if (--step.times == 0) channel.steps.pop_front();
    channel.is_busy = false;
    advance(channel);
}

void advance(Channel& channel) {
    last_event = s4u::Engine::get_clock();
    if (channel.is_busy || channel.steps.empty()) return;
    const Step& step = channel.steps.front();
    for (const Link* link : step.sources)
        if (link->arrived == 0) return;
    for (const auto& target : step.targets)
        if (target.first->free_slots == 0) return;
    channel.is_busy = true;
    after(given.step, [&channel] { end_step(channel); });
}

// The last byte has left. It takes a trip to arrive, and its acknowledgement frees the sender's
// slot.
void end_flow(Link& link) {
    after(link.trip(), [&link] { ++link.arrived, advance(*link.receiver); });
    after(2 * link.trip(), [&link] { ++link.free_slots, advance(*link.sender); });
    after(0, [&link] { link.flow = nullptr, transmit(link); });
}

// Returns whether the trace is of rank 0 alone.
bool read_trace() {
    std::vector<std::string> words;
    bool is_folded = true;
    for (std::string word; std::cin >> word; words.push_back(word))
        is_folded &= words.empty() || words.back() != "channel" || word == "0";

    for (size_t at = 0; at < words.size();) {
        const std::string& word = words[at++];
        const auto number = [&] { return std::stol(words.at(at++)); };
        if (word == "channel") {
            channels.push_back({int(number()), int(number()), {}});
            continue;
        }
        if (channels.empty()) fail("a trace must begin with a channel");
        Channel& channel = channels.back();
        if (word == "step") {
            channel.steps.push_back({number(), {}, {}});
            continue;
        }
        if (channel.steps.empty() || (word != "from" && word != "to")) fail("a word is misplaced");
        const int peer = number();
        const bool is_outward = word == "to" || is_folded;
        Link& link = is_outward ? links[{channel.number, channel.rank, peer}]
                                : links[{channel.number, peer, channel.rank}];
        if (word == "to") {
            link.sender = &channel;
            channel.steps.back().targets.emplace_back(&link, number());
        } else {
            link.receiver = &channel;
            channel.steps.back().sources.push_back(&link);
        }
    }
    return is_folded;
}

// A leaf's uplinks act as one link each way, and the spine itself never blocks. In a star zone a
// route is the source's links and then the destination's, so each host has two of either: for peers
// under its leaf, and for those across the spine.
void build_network(bool is_folded) {
    s4u::NetZone* zone = s4u::create_star_zone("cluster");
    const int hosts = is_folded ? 1 : given.hosts;
    const double uplinks = given.uplinks * given.rate / (is_folded ? given.leaf_hosts : 1);
    int names = 0;
    const auto new_link = [&](double rate) {
        return s4u::LinkInRoute(zone->create_link(std::to_string(++names), rate)->seal());
    };
    // By host, whether it sends, and whether across the spine.
    std::map<std::tuple<int, bool, bool>, s4u::Host*> ends;
    for (const bool sends : {false, true}) {
        std::vector<s4u::LinkInRoute> leaves;
        for (int host = 0; host < hosts; ++host) {
            if (host % given.leaf_hosts == 0) leaves.push_back(new_link(uplinks));
            std::vector route{new_link(given.rate)};
            for (const bool crosses : {false, true}) {
                if (crosses) route.push_back(leaves.back());
                s4u::Host* end = zone->create_host(std::to_string(++names), 1)->seal();
                auto* point = end->get_netpoint();
                zone->add_route(sends ? point : nullptr, sends ? nullptr : point, nullptr, nullptr,
                                route, false);
                zone->add_route(sends ? nullptr : point, sends ? point : nullptr, nullptr, nullptr,
                                {}, false);
                ends[{host, sends, crosses}] = end;
            }
        }
    }
    zone->seal();
    for (auto& [key, link] : links) {
        const auto [number, from, to] = key;
        if (!link.sender || !link.receiver) fail("a link has only one end");
        link.crosses_spine = from / given.leaf_hosts != to / given.leaf_hosts;
        link.source = ends.at({from, true, link.crosses_spine});
        link.destination = ends.at({is_folded ? 0 : to, false, link.crosses_spine});
    }
}

}  // namespace

int main(int count, char** arguments) {
    s4u::Engine engine(&count, arguments);
    if (count != 9) fail("the head of replay.cpp lists the eight arguments");
    const auto real = [&](int at) { return std::stod(arguments[at]); };
    given = {int(real(1)), int(real(2)), int(real(3)), real(4), real(5), real(6), real(7), real(8)};

    // Plain max-min sharing, with none of the corrections that SimGrid has for TCP.
    xbt_log_control_set("root.threshold:warning");
    s4u::Engine::set_config("network/model:CM02");
    s4u::Engine::set_config("network/crosstraffic:0");
    s4u::Engine::set_config("network/TCP-gamma:0");
    s4u::Engine::set_config("surf/precision", given.tick / 2);
    build_network(read_trace());

    s4u::Activity::on_completion_cb([](const s4u::Activity& flow) {
        end_flow(*static_cast<const s4u::Comm&>(flow).get_data<Link>());
    });
    after(0, [] {
        for (Channel& channel : channels) advance(channel);
    });
    engine.run();

    for (const Channel& channel : channels)
        if (!channel.steps.empty()) fail("a channel waits for ever");
    for (const auto& [key, link] : links)
        if (link.arrived || link.free_slots != kSlots) fail("a chunk is never received");
    std::printf("%.3f %.0f %.0f\n", last_event, sent_bytes, spine_bytes);
}
