# Defines streampool::streampool, the shared library, and streampool::static, which has pools of
# its own.

if(TARGET streampool::streampool)
  return()
endif()
get_filename_component(_streampool_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(streampool::streampool SHARED IMPORTED)
set_target_properties(streampool::streampool PROPERTIES
  IMPORTED_LOCATION "${_streampool_prefix}/lib/libstreampool.so"
  IMPORTED_SONAME libstreampool.so
  INTERFACE_INCLUDE_DIRECTORIES "${_streampool_prefix}/include")

string(REPLACE " " ";" _streampool_system "@SYSTEM_LIBRARIES@")
add_library(streampool::static STATIC IMPORTED)
set_target_properties(streampool::static PROPERTIES
  IMPORTED_LOCATION "${_streampool_prefix}/lib/libstreampool.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_streampool_prefix}/include"
  INTERFACE_LINK_LIBRARIES "${_streampool_system}")

unset(_streampool_prefix)
unset(_streampool_system)
