# The build's options, and the flags that all of Foveal's own targets share.

# An option that the environment can set too, which is the easy way through pip.
function(foveal_setting name default help)
  if(DEFINED ENV{${name}})
    set(default "$ENV{${name}}")
  endif()
  set(${name} "${default}" CACHE STRING "${help}")
endfunction()

foveal_setting(FOVEAL_CUDA AUTO "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc is found)")
foveal_setting(FOVEAL_CUDA_ARCHS "" "GPU architectures, such as \"80 90a 90-virtual\"; empty for all")
option(FOVEAL_PYTHON "Build the Python extension module" OFF)
option(FOVEAL_TESTS "Build the C++ tests" OFF)
option(FOVEAL_MODEL "Build the GPU kernels for the host model of the card, for tests" OFF)
option(FOVEAL_WERROR "Treat compiler warnings as errors" OFF)
option(FOVEAL_STRICT "Fail on register spills and serialised wgmma" OFF)
option(FOVEAL_SANITIZE "Build host code with AddressSanitizer and UBSan" OFF)
option(FOVEAL_BARRIER_TIMEOUT "Trap when a GPU barrier waits too long" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_library(foveal_internal INTERFACE)
target_include_directories(foveal_internal INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                     ${PROJECT_SOURCE_DIR}/src)
target_compile_options(foveal_internal INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(FOVEAL_WERROR)
  target_compile_options(foveal_internal INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Werror>
                                                   $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()
if(FOVEAL_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(foveal_internal
                         INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  target_link_options(foveal_internal INTERFACE ${sanitizers})
endif()
