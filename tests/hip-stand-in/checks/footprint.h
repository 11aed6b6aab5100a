// What a process holds of the runtime, and whether that grows as things are made and ended.
#pragma once

#include <filesystem>
#include <map>
#include <sstream>

#include "app.h"

constexpr int kLives = 20;
// A rank may begin its init before the last one's threads have let go.
constexpr int kMostLivesHeld = 6;

using Footprint = std::map<std::string, long>;

inline Footprint footprint(const App& app) {
    Footprint held;
    std::istringstream list(standInLiveObjects());
    std::string kind;
    for (long count; list >> count >> std::ws && std::getline(list, kind, ',');) held[kind] = count;
    for (const Member& member : app.members) {
        size_t free, total;
        HIP(hipSetDevice(member.rank));
        HIP(hipMemGetInfo(&free, &total));
        held["KiB on GPU " + std::to_string(member.rank)] = long(total - free) >> 10;
    }
    held["descriptors"] = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    return held;
}

inline void expect_bounded_growth(const App& app, Footprint before, Footprint with_one) {
    for (const auto& [kind, count] : footprint(app)) {
        const long growth = count - before[kind], one = with_one[kind] - before[kind];
        const std::string figures = std::to_string(growth) + " more " + kind + ", at " +
                                    std::to_string(one) + " for one life";
        EXPECT(growth <= kMostLivesHeld * std::max(one, 1L), figures);
    }
}
