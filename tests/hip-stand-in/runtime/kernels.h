// Runs the CPU build of the kernels in place of a code object's.
#pragma once

#include <string_view>

#include "devices.h"
#include "platform_cpu.h"

namespace stand_in {

using Kernel = ox::CpuKernel;

// NULL if there is none of that name.
const Kernel* find_kernel(std::string_view name);

// Copies the arguments.
Work kernel_work(const Kernel& kernel, Device& device, unsigned blocks, const void* arguments);

}  // namespace stand_in
