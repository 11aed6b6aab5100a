// `oxccl doctor` on machines with faults.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "check.h"

namespace {

void expect_report(const std::string& flags, int status, std::initializer_list<const char*> parts) {
    const std::string command =
        std::getenv("OXCCL_TEST_COMMAND") + (" doctor --seconds 0 " + flags);
    const std::string report = run_supervisors(1, [&](int) {
        const int ending = std::system(command.c_str());
        EXPECT(WIFEXITED(ending) && WEXITSTATUS(ending) == status);
    });
    for (const char* part : parts) EXPECT(occurrences(report, part), part + ("\nin\n" + report));
}

}  // namespace

CHECK(doctor_passes_a_healthy_machine) {
    use_machine("mi250x");
    set("OXCCL_TEST_HIP_VISIBLE", "0,1,3");
    expect_report("", 0,
                  {"Back end: hip 7.1.0", "0    same    xGMI*4  relay", "Ring [",
                   "passed     one process, peer memory, LL", "96 in graph replays",
                   "bus bandwidth", "Problems: none"});
}

CHECK(doctor_names_what_slows_a_pcie_machine) {
    namespace fs = std::filesystem;
    char root[] = "/tmp/oxccl-machine-XXXXXX";
    EXPECT(mkdtemp(root));
    const auto put = [&](const std::string& name, const char* text) {
        fs::create_directories((fs::path(root) / name).parent_path());
        std::ofstream(fs::path(root) / name) << text;
    };
    const std::string gpu = "sys/bus/pci/devices/f000:28:00.0/";
    put(gpu + "iommu_group/type", "DMA-FQ\n");
    put(gpu + "resource", "0x00000000d0000000 0x00000000dfffffff 0x000000000014220c\n");
    put(gpu + "mem_info_vram_total", "25753026560\n");
    put("proc/sys/kernel/numa_balancing", "1\n");
    set("OXCCL_SYSFS_ROOT", root);
    expect_report("--no-test", 0,
                  {"addresses for GPU 1,", "iommu=pt", "memory of GPU 1,", "Resizable BAR",
                   "numa_balancing=0", "the links between the GPUs are unknown"});
    fs::remove_all(root);
}

CHECK(doctor_tells_a_fallback_from_a_pass) {
    set("OXCCL_TEST_HIP_DEVICES", "2");
    set("OXCCL_TEST_HIP_REFUSE_IPC", "1");
    expect_report("", 0,
                  {"fell back  a process a rank, peer memory, Simple",
                   "passed     one process, peer memory, Simple", "warning: ranks 0 and 1 cannot"});
}

// The first downloads are those of init.
CHECK(doctor_catches_one_wrong_bit) {
    set("OXCCL_TEST_HIP_DEVICES", "2");
    set("NCCL_P2P_DISABLE", "1");
    set("OXCCL_TEST_HIP_SPOIL_DOWNLOAD", "3");
    expect_report("", 1,
                  {"FAILED     a process a rank, host memory, LL", "WRONG DATA on rank",
                   "FAILED     every collective"});
}

CHECK(doctor_outlasts_a_runtime_that_hangs) {
    set("OXCCL_TEST_HIP_DEVICES", "2");
    set("OXCCL_TEST_HIP_HANG", "hipInit");
    expect_report("-T 2", 1, {"Linux", "looking at the GPUs: it hung", "Self-test: not run"});
}

CHECK(doctor_finds_the_setting_that_avoids_a_hang) {
    set("OXCCL_TEST_HIP_DEVICES", "2");
    set("OXCCL_TEST_HIP_HANG", "hipDeviceEnablePeerAccess");
    expect_report(
        "-T 8", 1,
        {"FAILED     one process, peer memory, LL: it hung", "remedy: set NCCL_P2P_DISABLE=1"});
}

CHECK(doctor_names_a_gpu_with_no_kernels) {
    set("OXCCL_TEST_HIP_ARCH", "gfx000");
    expect_report("", 1, {"ERROR: GPU 0: no kernels for this gfx000"});
}
