cmake_minimum_required(VERSION 3.24)
project(foveal VERSION 0.1.0 LANGUAGES CXX)

include(cmake/Options.cmake)
if(FOVEAL_MODEL)
  include(tests/model/Model.cmake)
else()
  include(cmake/Cuda.cmake)
endif()
include(cmake/Highway.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB host_sources CONFIGURE_DEPENDS src/core/*.cc src/cpu/*.cc)
file(GLOB api_sources CONFIGURE_DEPENDS src/api/*.cc)

add_library(foveal STATIC ${host_sources} ${api_sources})
add_library(foveal::foveal ALIAS foveal)
target_compile_features(foveal PUBLIC cxx_std_20)
target_include_directories(foveal PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(foveal PRIVATE $<BUILD_INTERFACE:foveal_internal>
                                     $<BUILD_INTERFACE:foveal_highway> OpenMP::OpenMP_CXX)

# The core and the CPU kernels don't see these, so they compile alike with and without CUDA.
set(FOVEAL_BUILD_DEFINITIONS
    FOVEAL_VERSION="${PROJECT_VERSION}"
    FOVEAL_WITH_CUDA=${FOVEAL_WITH_CUDA}
    FOVEAL_WITH_SM90=${FOVEAL_WITH_SM90}
    FOVEAL_WITH_SM100=${FOVEAL_WITH_SM100}
    FOVEAL_CUDA_ARCHITECTURES="${FOVEAL_CUDA_ARCHITECTURES}")
set_property(SOURCE ${api_sources} APPEND PROPERTY COMPILE_DEFINITIONS ${FOVEAL_BUILD_DEFINITIONS})

if(FOVEAL_WITH_CUDA)
  file(GLOB_RECURSE cuda_host_sources CONFIGURE_DEPENDS src/cuda/*.cc)
  file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS src/cuda/*.cu)
  file(GLOB_RECURSE sm90_sources CONFIGURE_DEPENDS src/cuda/sm90/*.cu)
  file(GLOB_RECURSE sm100_sources CONFIGURE_DEPENDS src/cuda/sm100/*.cu)
  list(REMOVE_ITEM portable_sources ${sm90_sources} ${sm100_sources} "")
  target_sources(foveal PRIVATE ${cuda_host_sources})
  set_property(SOURCE ${cuda_host_sources} APPEND PROPERTY COMPILE_DEFINITIONS
                                                           ${FOVEAL_BUILD_DEFINITIONS})
  foveal_add_cuda_sources(foveal PORTABLE ${portable_sources} SM90 ${sm90_sources} SM100 ${sm100_sources})
endif()

if(FOVEAL_PYTHON OR FOVEAL_MODEL OR SKBUILD)
  include(cmake/Python.cmake)
endif()
if(FOVEAL_TESTS)
  include(cmake/Tests.cmake)
endif()
if(FOVEAL_MODEL)
  foveal_make_model_package()
else()
  include(cmake/Install.cmake)
endif()
