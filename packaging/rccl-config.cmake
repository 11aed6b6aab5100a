# oxccl as RCCL's CMake package: find_package(rccl) gives the target roc::rccl.

get_filename_component(_oxccl_here "${CMAKE_CURRENT_LIST_FILE}" REALPATH)
get_filename_component(_oxccl_prefix "${_oxccl_here}/../../../.." ABSOLUTE)

if(NOT TARGET roc::rccl)
  add_library(roc::rccl SHARED IMPORTED)
  set_target_properties(roc::rccl PROPERTIES
    IMPORTED_LOCATION "${_oxccl_prefix}/lib/librccl.so.1"
    IMPORTED_SONAME librccl.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_oxccl_prefix}/include")

  # RCCL's target brings HIP with it. Ours does too, but can do without.
  find_package(hip CONFIG QUIET)
  if(TARGET hip::host)
    set_target_properties(roc::rccl PROPERTIES INTERFACE_LINK_LIBRARIES hip::host)
  endif()
endif()

# The spellings of older projects.
if(NOT TARGET rccl)
  add_library(rccl INTERFACE IMPORTED)
  set_target_properties(rccl PROPERTIES INTERFACE_LINK_LIBRARIES roc::rccl)
endif()
foreach(_oxccl_name rccl RCCL)
  set(${_oxccl_name}_INCLUDE_DIR "${_oxccl_prefix}/include")
  set(${_oxccl_name}_INCLUDE_DIRS "${_oxccl_prefix}/include")
  set(${_oxccl_name}_LIBRARY roc::rccl)
  set(${_oxccl_name}_LIBRARIES roc::rccl)
endforeach()

unset(_oxccl_here)
unset(_oxccl_prefix)
