// Chooses the calls that are made to fail.
#pragma once

namespace stand_in {

// False for code in the program itself.
bool is_from_library(const void* code);

// Counts a call from a library.
bool is_due_to_fail(const char* name);

// Counts a call from anywhere, since a Rust program has the library inside it.
bool is_due_to_hang(const char* name);

}  // namespace stand_in
