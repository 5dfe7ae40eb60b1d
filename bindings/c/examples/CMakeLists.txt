cmake_minimum_required(VERSION 3.16)
project(usmpool_examples C CXX)

find_package(usmpool 0.1 REQUIRED)
set(USMPOOL_TARGET usmpool::usmpool CACHE STRING "usmpool::usmpool or usmpool::usmpool_static")
set(CMAKE_CXX_STANDARD 17)

foreach(source quickstart.c provider.c containers.cpp)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${USMPOOL_TARGET})
endforeach()
