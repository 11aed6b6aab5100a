# A project that knows only RCCL. tests/install/run puts the example beside this file.
cmake_minimum_required(VERSION 3.16)
project(consumer C)

find_package(rccl 99 QUIET)
if(rccl_FOUND)
  message(FATAL_ERROR "version ${rccl_VERSION} passed for 99")
endif()

find_package(rccl 2.20 REQUIRED)
file(WRITE "${CMAKE_BINARY_DIR}/version" "${rccl_VERSION}")
find_package(Threads REQUIRED)
add_executable(all_reduce all_reduce.c)
target_link_libraries(all_reduce PRIVATE roc::rccl Threads::Threads)
