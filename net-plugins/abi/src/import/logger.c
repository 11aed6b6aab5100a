// The logger that plugins are given. It is in C because stable Rust cannot define a variadic.

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#pragma GCC visibility push(hidden)

enum { LOG_TRACE = 5 };

typedef void (*Sink)(int level, const char* message);

static _Atomic(Sink) sink;

void oxccl_net_log_to(Sink given) { atomic_store(&sink, given); }

__attribute__((format(printf, 5, 6))) void oxccl_net_log(int level, unsigned long subsystems,
                                                         const char* file, int line,
                                                         const char* format, ...) {
    (void)subsystems, (void)file, (void)line;
    // Traces come from the data path, and nobody reads them.
    if (level == LOG_TRACE || format == NULL) return;
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    Sink current = atomic_load(&sink);
    if (length >= 0) current(level, message);
}
