// Code objects and launches. Of a code object only the metadata is read.
#include <elf.h>

#include <cstring>

#include "address_space.h"
#include "capture.h"
#include "kernels.h"

using namespace stand_in;

namespace {

constexpr unsigned kMostThreads = 512;
constexpr uintptr_t kBufferPointer = 1;
constexpr uintptr_t kBufferSize = 2;
constexpr uintptr_t kEndMarker = 3;
constexpr const char* kPlainLaunches = "the stand-in has one dimension and no dynamic local memory";

struct Module {
    Device& device;
    // HIP keeps reading the caller's image, and so does this.
    std::string_view metadata;
};

struct Function {
    hipModule_t module;
    const Kernel& kernel;
};

auto& modules = Table<hipModule_t, Module>::make("modules");
auto& functions = *new std::map<hipFunction_t, Function>;

std::string_view metadata_of(const void* image) {
    const char* bytes = static_cast<const char*>(image);
    const auto& header = *static_cast<const Elf64_Ehdr*>(image);
    require(std::memcmp(bytes, ELFMAG, SELFMAG) == 0 && header.e_machine == EM_AMDGPU,
            "it is not an AMD code object", hipErrorInvalidImage);
    const auto* segments = reinterpret_cast<const Elf64_Phdr*>(bytes + header.e_phoff);
    for (const Elf64_Phdr& segment : std::span(segments, header.e_phnum)) {
        if (segment.p_type == PT_NOTE) return {bytes + segment.p_offset, segment.p_filesz};
    }
    throw Refusal{hipErrorInvalidImage, "the code object has no metadata"};
}

std::string_view target_of(std::string_view metadata) {
    constexpr std::string_view kTriple = "amdgcn-amd-amdhsa--";
    const size_t at = metadata.find(kTriple);
    require(at != metadata.npos, "the code object names no target", hipErrorInvalidImage);
    const std::string_view rest = metadata.substr(at + kTriple.size());
    return rest.substr(0, rest.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-"));
}

const void* arguments_of(const Kernel& kernel, void** parameters, void** extra) {
    require(!parameters != !extra, "the arguments must be given in exactly one way");
    if (parameters) return parameters[0];
    require(uintptr_t(extra[0]) == kBufferPointer && uintptr_t(extra[2]) == kBufferSize &&
                uintptr_t(extra[4]) == kEndMarker,
            "the list of extras has the wrong markers");
    require(*static_cast<size_t*>(extra[3]) == kernel.argument_bytes,
            "the arguments have the wrong size");
    return extra[1];
}

Ticket launch(hipFunction_t handle, unsigned blocks, unsigned threads, hipStream_t stream_handle,
              void** parameters, void** extra) {
    wait_for_frees();
    require(functions.contains(handle), "it is not a function", hipErrorInvalidHandle);
    const auto& [module, kernel] = functions.at(handle);
    const auto stream = stream_at(stream_handle);
    Device& device = stream->device;
    require(&device == &current_device(), "the stream is of another device", hipErrorInvalidHandle);
    require(&device == &modules.at(module)->device, "the kernel is of another device",
            hipErrorInvalidDevice);
    require(blocks > 0 && threads > 0, "the launch is empty");
    require(threads <= kMostThreads, "the block is too large", hipErrorLaunchFailure);
    const void* arguments = arguments_of(kernel, parameters, extra);
    return enqueue(*stream, kernel_work(kernel, device, blocks, arguments));
}

}  // namespace

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    return serve([&] {
        const std::string_view metadata = metadata_of(image);
        require(target_of(metadata) == options().architecture,
                "the code object is for another architecture", hipErrorNoBinaryForGpu);
        *module = modules.add(std::make_shared<Module>(current_device(), metadata));
    });
}

hipError_t hipModuleUnload(hipModule_t module) {
    return serve_release([&] {
        refuse_if_unsafe_for_capture();
        modules.take(module);
    });
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
    return serve([&] {
        const std::string_view metadata = modules.at(module)->metadata;
        require(metadata.find(std::string(name) + ".kd") != metadata.npos,
                "the code object has no such kernel", hipErrorNotFound);
        const Kernel* kernel = find_kernel(name);
        if (!kernel) crash("the kernels' CPU build has no such kernel");
        *function = hipFunction_t(new_handle());
        functions.emplace(*function, Function{module, *kernel});
    });
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y,
                                 unsigned blocks_z, unsigned threads, unsigned threads_y,
                                 unsigned threads_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
    return serve([&] {
        require(blocks_y * blocks_z * threads_y * threads_z == 1 && !shared_bytes, kPlainLaunches);
        launch(function, blocks, threads, stream, parameters, extra);
    });
}

hipError_t hipExtModuleLaunchKernel(hipFunction_t function, unsigned all_threads, unsigned all_y,
                                    unsigned all_z, unsigned threads, unsigned threads_y,
                                    unsigned threads_z, size_t shared_bytes, hipStream_t stream,
                                    void** parameters, void** extra, hipEvent_t start,
                                    hipEvent_t stop, unsigned flags) {
    return serve([&] {
        require(all_y * all_z * threads_y * threads_z == 1 && !shared_bytes, kPlainLaunches);
        require(threads > 0 && all_threads % threads == 0, "the grid is not whole blocks");
        require(!start && stop && !flags && !stream_at(stream)->capture,
                "the stand-in has this call only for an eager launch with a stop event");
        const auto event = event_at(stop);
        require(&event->device == &current_device(), "the event is of another device");
        bind_event(*event,
                   launch(function, all_threads / threads, threads, stream, parameters, extra));
    });
}
