# Defines `foveal_highway`: Google Highway's headers and nothing else. src/cpu/dispatch.cc asks the CPU what it
# can run, so neither the library nor a wheel needs libhwy.
find_path(FOVEAL_HIGHWAY_INCLUDE_DIR hwy/highway.h DOC "The folder that holds hwy/highway.h (1.0.3 or later)")
if(NOT FOVEAL_HIGHWAY_INCLUDE_DIR)
  message(STATUS "Highway is not installed (Debian and Ubuntu: libhwy-dev); downloading its headers")
  include(FetchContent)
  FetchContent_Declare(highway
    GIT_REPOSITORY https://github.com/google/highway.git GIT_TAG 1.2.0 GIT_SHALLOW ON
    SOURCE_SUBDIR headers-only)  # No such folder, so Highway's own build is left out.
  FetchContent_MakeAvailable(highway)
  set(FOVEAL_HIGHWAY_INCLUDE_DIR "${highway_SOURCE_DIR}")
endif()

add_library(foveal_highway INTERFACE)
target_include_directories(foveal_highway SYSTEM INTERFACE "${FOVEAL_HIGHWAY_INCLUDE_DIR}")
