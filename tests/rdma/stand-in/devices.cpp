// Devices, ports and events, which follow the files under $OXCCL_SYSFS_ROOT as they change.

#include <arpa/inet.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "objects.h"

#undef ibv_query_port

int poll_completions(ibv_cq*, int, ibv_wc*);
int post_sends(ibv_qp*, ibv_send_wr*, ibv_send_wr**);
int post_receives(ibv_qp*, ibv_recv_wr*, ibv_recv_wr**);

namespace {

auto list(const std::string& folder) {
    std::error_code ignored;
    return std::filesystem::directory_iterator(folder, ignored);
}

std::string first_line(const std::string& path) {
    std::string line;
    std::getline(std::ifstream(path), line);
    return line;
}

void raise(Context& context, ibv_event_type event) {
    context.events.push_back(event);
    eventfd_write(context.async_fd, 1);
}

uint64_t total(const std::string& device, uint64_t Context::* counter) {
    std::lock_guard held(world().lock);
    uint64_t sum = 0;
    for (const Context* context : world().contexts) {
        if (device == context->where.name) sum += context->*counter;
    }
    return sum;
}

}  // namespace

void require(bool holds, const char* rule) {
    if (holds) return;
    fprintf(stderr, "stand-in libibverbs: %s\n", rule);
    abort();
}

void journal(const Context& context, const std::string& line) {
    std::ofstream(context.where.root + "/journal", std::ios::app)
        << std::string(context.where.name) + " " + line + "\n";
}

bool has_file(const Context& context, const char* name) {
    return std::filesystem::exists(context.where.folder + "/" + name);
}

void read_port(Context& context) {
    std::string port = context.where.folder + "/ports/1/";
    std::map<int, Gid> gids;
    for (const auto& entry : list(port + "gids")) {
        Gid gid{};
        inet_pton(AF_INET6, first_line(entry.path()).c_str(), gid.data());
        if (gid != Gid{}) gids[std::stoi(entry.path().filename())] = gid;
    }
    bool active = first_line(port + "state") == "4: ACTIVE";
    if (active != context.active) {
        raise(context, active ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
    }
    if (gids != context.gids) raise(context, IBV_EVENT_GID_CHANGE);
    context.active = active;
    context.gids = gids;
    context.loss = first_line(port + "loss");
    context.network = std::hash<std::string>()(first_line(port + "network"));
}

extern "C" {

int ibv_fork_init() { return 0; }

ibv_device** ibv_get_device_list(int* count) {
    const char* root = getenv("OXCCL_SYSFS_ROOT");
    require(root, "OXCCL_SYSFS_ROOT must name a fixture");
    std::vector<ibv_device*> found;
    for (const auto& entry : list(std::string(root) + "/sys/class/infiniband")) {
        auto* device = new Device{{}, root, entry.path()};
        entry.path().filename().string().copy(device->name, sizeof device->name - 1);
        found.push_back(device);
    }
    *count = static_cast<int>(found.size());
    auto* devices = new ibv_device*[found.size() + 1]();
    std::ranges::copy(found, devices);
    return devices;
}

void ibv_free_device_list(ibv_device** devices) {
    for (auto* device = devices; *device; ++device) delete static_cast<Device*>(*device);
    delete[] devices;
}

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

ibv_context* ibv_open_device(ibv_device* device) {
    std::lock_guard held(world().lock);
    auto* context = new Context();
    context->where = *static_cast<Device*>(device);
    context->flushes = !has_file(*context, "ignores_flushes");
    context->reorders = has_file(*context, "reorders");
    context->traces = has_file(*context, "traces");
    std::ifstream(context->where.folder + "/ece") >> context->ece.vendor_id >> context->ece.options;
    context->ops.poll_cq = poll_completions;
    context->ops.post_send = post_sends;
    context->ops.post_recv = post_receives;
    context->async_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    for (const char* folder : {"/ports/1", "/ports/1/gids"}) {
        std::string path = context->where.folder + folder;
        inotify_add_watch(world().watcher, path.c_str(), IN_MOVED_TO);
    }
    read_port(*context);
    world().contexts.insert(context);
    ++world().objects;
    return context;
}

int ibv_close_device(ibv_context* handle) {
    std::lock_guard held(world().lock);
    Context* context = &context_of(handle);
    require(context->children == 0, "a device is closed after its objects");
    close(context->async_fd);
    world().contexts.erase(context);
    --world().objects;
    delete context;
    return 0;
}

int ibv_query_port(ibv_context* handle, uint8_t number, _compat_ibv_port_attr* attributes) {
    std::lock_guard held(world().lock);
    if (number != 1) return EINVAL;
    Context& context = context_of(handle);
    auto* port = reinterpret_cast<ibv_port_attr*>(attributes);
    port->state = context.active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
    port->active_mtu = IBV_MTU_4096;
    port->max_msg_sz = 1 << 30;
    port->lid = static_cast<uint16_t>(atoi(first_line(context.where.folder + "/lid").c_str()));
    return 0;
}

// Blocks unless the caller has made the descriptor non-blocking.
int ibv_get_async_event(ibv_context* handle, ibv_async_event* event) {
    eventfd_t one;
    if (eventfd_read(handle->async_fd, &one) != 0) return -1;
    std::lock_guard held(world().lock);
    auto& events = context_of(handle).events;
    event->element.port_num = 1;
    event->event_type = events.front();
    events.pop_front();
    ++world().objects;
    return 0;
}

void ibv_ack_async_event(ibv_async_event*) {
    std::lock_guard held(world().lock);
    --world().objects;
}

const char* ibv_event_type_str(ibv_event_type event) {
    if (event == IBV_EVENT_GID_CHANGE) return "GID table change";
    return event == IBV_EVENT_PORT_ACTIVE ? "port active" : "port error";
}

const char* ibv_wc_status_str(ibv_wc_status status) {
    return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "another error";
}

// For the tests.
long stand_in_objects() {
    std::lock_guard held(world().lock);
    return world().objects;
}

uint64_t stand_in_bytes_written(const char* device) {
    return total(device, &Context::bytes_written);
}

uint64_t stand_in_bytes_read(const char* device) { return total(device, &Context::bytes_read); }
}
