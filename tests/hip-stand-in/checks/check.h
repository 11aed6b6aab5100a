// Declares checks, and runs their parts in new processes: the first process never calls HIP.
#pragma once

#include <functional>
#include <string>

#include "../runtime/api.h"

#define CHECK(name)                                      \
    static void name();                                  \
    static const Registration name##_entry(#name, name); \
    static void name()

// The optional second argument is a string to print on failure.
#define EXPECT(condition, ...) \
    ((condition) ? void() : fail(__FILE__, __LINE__, #condition __VA_OPT__(, ) __VA_ARGS__))

#define HIP(call) EXPECT((call) == hipSuccess)

struct Registration {
    Registration(const char* name, void (*body)());
};

[[noreturn]] void fail(const char* file, int line, const char* condition,
                       const std::string& detail = "");

struct Outcome {
    bool has_passed;
    // What all the processes printed.
    std::string output;
};

// Runs `body` in `count` processes. A process that hangs is ended, and so are all if one fails.
Outcome try_processes(int count, const std::function<void(int index)>& body);
// The same, but they must pass. Returns their output.
std::string run_processes(int count, const std::function<void(int index)>& body);
// Likewise, with no deadline, for processes that only run others.
std::string run_supervisors(int count, const std::function<void(int index)>& body);

// Zeroed memory that later processes share.
void* shared_memory(size_t bytes);

// Polls. If `condition` never holds, the process counts as hung, and its last `state` is printed.
void await(const std::function<bool()>& condition, const std::function<std::string()>& state = {});

// Sets a variable for the processes that this check starts later.
void set(const char* variable, const char* value);
// Gives them the sysfs of a machine that the Makefile wrote.
void use_machine(const std::string& name);

int occurrences(const std::string& text, const std::string& part);
