# Defines usmpool::usmpool, the shared library, and usmpool::usmpool_static.

if(TARGET usmpool::usmpool)
  return()
endif()

# Through the real path, since /lib may be a link to /usr/lib.
get_filename_component(_usmpool_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_usmpool_prefix "${_usmpool_prefix}/../../.." ABSOLUTE)

add_library(usmpool::usmpool SHARED IMPORTED)
set_target_properties(usmpool::usmpool PROPERTIES
  IMPORTED_LOCATION "${_usmpool_prefix}/lib/libusmpool.so.1"
  IMPORTED_SONAME libusmpool.so.1
  INTERFACE_INCLUDE_DIRECTORIES "${_usmpool_prefix}/include")

add_library(usmpool::usmpool_static STATIC IMPORTED)
set_target_properties(usmpool::usmpool_static PROPERTIES
  IMPORTED_LOCATION "${_usmpool_prefix}/lib/libusmpool.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_usmpool_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;dl;m")

unset(_usmpool_prefix)
