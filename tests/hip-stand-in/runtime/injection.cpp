#include "injection.h"

#include <execinfo.h>
#include <link.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "calls.h"
#include "options.h"

namespace stand_in {
namespace {

struct Plan {
    // Empty for any call.
    std::string name;
    // 0 for every time.
    long nth = 0;
    bool counts_stacks = false;
    long counted = 0;
    std::set<std::vector<void*>> stacks = {};

    bool covers(const char* call) const { return name.empty() || name == call; }
};

// The variable holds NAME, NAME:N or :N.
std::optional<Plan> plan_from_environment(const char* variable) {
    const std::string text = text_option(variable, "");
    if (text.empty()) return {};
    const size_t colon = text.find(':');
    return Plan{text.substr(0, colon), colon == text.npos ? 0 : std::stol(text.substr(colon + 1))};
}

std::optional<Plan>& plan() {
    static auto& plan = *new std::optional(plan_from_environment("FAIL"));
    return plan;
}

void set_plan(std::optional<Plan> next) {
    const std::lock_guard guard(big_lock);
    plan() = std::move(next);
}

const char* failed_call = nullptr;

// The part below the program's own frames, which say only where the test was.
std::vector<void*> library_stack() {
    std::vector<void*> frames(128);
    frames.resize(backtrace(frames.data(), int(frames.size())));
    std::erase_if(frames, [](void* frame) { return !is_from_library(frame); });
    return frames;
}

struct Span {
    uintptr_t start = 0;
    uintptr_t end = 0;
};

Span program_span() {
    Span span;
    // The loader lists the program first.
    const auto measure = [](dl_phdr_info* program, size_t, void* result) {
        Span& span = *static_cast<Span*>(result);
        span.start = program->dlpi_addr;
        for (int index = 0; index < program->dlpi_phnum; ++index) {
            const auto& segment = program->dlpi_phdr[index];
            span.end = std::max(span.end, span.start + segment.p_vaddr + segment.p_memsz);
        }
        return 1;
    };
    dl_iterate_phdr(measure, &span);
    return span;
}

const Span kProgram = program_span();

}  // namespace

bool is_from_library(const void* code) {
    return uintptr_t(code) < kProgram.start || uintptr_t(code) >= kProgram.end;
}

bool is_due_to_fail(const char* name) {
    auto& current = plan();
    if (!current || !current->covers(name)) return false;
    if (current->counts_stacks && !current->stacks.insert(library_stack()).second) return false;
    if (current->nth != 0) {
        if (++current->counted < current->nth) return false;
        current.reset();
    }
    failed_call = name;
    return true;
}

bool is_due_to_hang(const char* name) {
    static auto& plan = *new std::optional(plan_from_environment("HANG"));
    return plan && plan->covers(name) && ++plan->counted >= plan->nth;
}

}  // namespace stand_in

using namespace stand_in;

void standInFailAtNewStack(long nth) { set_plan(Plan{"", nth, true}); }

void standInStopFailing() { set_plan({}); }

const char* standInFailedCall() {
    const std::lock_guard guard(big_lock);
    return failed_call;
}
