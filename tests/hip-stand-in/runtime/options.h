// The machine that the stand-in pretends to be. README.md lists the variables.
#pragma once

#include <cstdlib>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

namespace stand_in {

constexpr const char* kDefaultArchitecture = "gfx942";

inline std::string text_option(const std::string& name, const char* otherwise) {
    const char* value = std::getenv(("OXCCL_TEST_HIP_" + name).c_str());
    return value && *value ? value : otherwise;
}

inline int number_option(const std::string& name, int otherwise) {
    return std::stoi(text_option(name, std::to_string(otherwise).c_str()));
}

// The machine's number for each of this process's devices.
inline std::vector<int> visible_gpus() {
    std::vector<int> gpus;
    std::istringstream list(text_option("VISIBLE", ""));
    for (std::string item; std::getline(list, item, ',');) gpus.push_back(std::stoi(item));
    if (!gpus.empty()) return gpus;
    gpus.resize(number_option("DEVICES", 8));
    std::iota(gpus.begin(), gpus.end(), 0);
    return gpus;
}

struct Options {
    std::string architecture = text_option("ARCH", kDefaultArchitecture);
    int version = number_option("VERSION", 70'100'000);
    std::vector<int> gpus = visible_gpus();
    int devices = int(gpus.size());
    int compute_units = number_option("UNITS", 12);
    int queues = number_option("QUEUES", 4);
    size_t memory_bytes = size_t(number_option("MEMORY_MIB", 16 << 10)) << 20;
    bool has_xgmi = number_option("XGMI", 1);
    bool has_flush_register = number_option("HDP", 1);
    bool refuses_ipc = number_option("REFUSE_IPC", 0);
    bool refuses_peers = number_option("REFUSE_PEERS", 0);
    bool loses_peer_writes = number_option("LOSE_PEER_WRITES", 0);
    bool fails_maps = number_option("FAIL_MAPS", 0);
    int spoilt_download = number_option("SPOIL_DOWNLOAD", 0);
    bool traces = number_option("TRACE", 0);

    bool is_before(int major, int minor) const { return version / 100'000 < 100 * major + minor; }
};

// Read at first use, so that a test may set the variables after it has forked.
inline const Options& options() {
    static const Options& options = *new Options;
    return options;
}

}  // namespace stand_in
