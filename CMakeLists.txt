cmake_minimum_required(VERSION 3.24)
project(foveal VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

file(GLOB_RECURSE foveal_sources CONFIGURE_DEPENDS src/*.cc)
add_library(foveal STATIC ${foveal_sources})
target_include_directories(foveal PUBLIC include PRIVATE src)
