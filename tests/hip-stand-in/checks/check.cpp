#include "check.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <map>
#include <set>

namespace {

// Only to end a hang: a process needs well under a second.
constexpr unsigned kHungAfterSeconds = 60;

auto& checks() {
    static std::map<std::string, void (*)()> checks;
    return checks;
}

pid_t start(int output, const std::function<void()>& body) {
    std::fflush(nullptr);
    const pid_t child = fork();
    EXPECT(child >= 0);
    if (child != 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    body();
    std::exit(0);
}

std::string contents(int file) {
    std::string text(lseek(file, 0, SEEK_END), '\0');
    EXPECT(pread(file, text.data(), text.size(), 0) == ssize_t(text.size()));
    return text;
}

Outcome supervise(int count, const std::function<void(int)>& body) {
    FILE* output = std::tmpfile();
    EXPECT(output && fcntl(fileno(output), F_SETFL, O_APPEND) == 0);
    std::set<pid_t> running;
    for (int index = 0; index < count; ++index) {
        running.insert(start(fileno(output), [&] { body(index); }));
    }
    bool has_passed = true;
    while (!running.empty()) {
        int status = 0;
        running.erase(wait(&status));
        if (status == 0 || !has_passed) continue;
        has_passed = false;
        if (WIFSIGNALED(status)) {
            const int signal = WTERMSIG(status);
            dprintf(fileno(output), "a process %s\n",
                    signal == SIGALRM ? "hung" : strsignal(signal));
        }
        for (const pid_t other : running) kill(other, SIGKILL);
    }
    const Outcome outcome{has_passed, contents(fileno(output))};
    std::fclose(output);
    return outcome;
}

}  // namespace

Registration::Registration(const char* name, void (*body)()) { checks()[name] = body; }

void fail(const char* file, int line, const char* condition, const std::string& detail) {
    std::fflush(stdout);
    std::fprintf(stderr, "%s:%d: expected %s\n%s\n", file, line, condition, detail.c_str());
    _exit(1);
}

Outcome try_processes(int count, const std::function<void(int)>& body) {
    return supervise(count, [&](int index) {
        alarm(kHungAfterSeconds);
        try {
            body(index);
        } catch (const std::exception& error) {
            fail(__FILE__, __LINE__, "no exception", error.what());
        }
    });
}

std::string run_processes(int count, const std::function<void(int)>& body) {
    const Outcome outcome = try_processes(count, body);
    EXPECT(outcome.has_passed, outcome.output);
    return outcome.output;
}

std::string run_supervisors(int count, const std::function<void(int)>& body) {
    const Outcome outcome = supervise(count, body);
    EXPECT(outcome.has_passed, outcome.output);
    return outcome.output;
}

void* shared_memory(size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(start != MAP_FAILED);
    return start;
}

void await(const std::function<bool()>& condition, const std::function<std::string()>& state) {
    const time_t end = time(nullptr) + kHungAfterSeconds / 3;
    while (!condition()) {
        EXPECT(time(nullptr) < end, "a wait never ended: " + (state ? state() : ""));
        usleep(1000);
    }
}

void set(const char* variable, const char* value) { setenv(variable, value, 1); }

void use_machine(const std::string& name) {
    set("OXCCL_SYSFS_ROOT", (std::getenv("OXCCL_TEST_MACHINES") + ("/" + name)).c_str());
}

int occurrences(const std::string& text, const std::string& part) {
    int count = 0;
    for (size_t at = text.find(part); at != text.npos; at = text.find(part, at + 1)) ++count;
    return count;
}

// The argument, if any, selects the checks whose names hold it.
int main(int count, char** arguments) {
    int ran = 0, failed = 0;
    for (const auto& [name, body] : checks()) {
        if (count > 1 && !occurrences(name, arguments[1])) continue;
        const Outcome outcome = supervise(1, [&](int) { body(); });
        std::printf("check %s ... %s\n%s", name.c_str(), outcome.has_passed ? "ok" : "FAILED",
                    outcome.output.c_str());
        std::fflush(stdout);
        ++ran;
        failed += !outcome.has_passed;
    }
    std::printf("%d checks, of which %d failed\n", ran, failed);
    return ran == 0 || failed != 0;
}
