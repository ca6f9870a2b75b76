# Stands in for cmake/Cuda.cmake: the host compiler builds the kernels against the model.
set(FOVEAL_WITH_CUDA 1)
set(FOVEAL_WITH_SM90 1)
set(FOVEAL_WITH_SM100 1)
set(FOVEAL_CUDA_ARCHITECTURES "sm_80 sm_89 sm_90a sm_100f")

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR FOVEAL_SANITIZE)
  message(FATAL_ERROR "FOVEAL_MODEL needs GCC, and does not go with FOVEAL_SANITIZE")
endif()
find_package(Boost CONFIG REQUIRED COMPONENTS context)

set(model_folder ${CMAKE_CURRENT_LIST_DIR})
file(GLOB card_sources CONFIGURE_DEPENDS ${model_folder}/card/*.cc)
add_library(foveal_card OBJECT ${card_sources})
target_include_directories(foveal_card PUBLIC ${model_folder}/include ${model_folder})
target_compile_options(foveal_card PRIVATE -march=native -ffp-contract=fast -fno-strict-aliasing -g1
                                           -fvisibility=hidden)
target_link_libraries(foveal_card PRIVATE foveal_internal PUBLIC Boost::context backtrace)

# Compiles .cu files as C++, with the model's headers ahead of src/.
function(foveal_add_model_kernels name)
  add_library(${name} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE foveal_card foveal_internal)
  target_compile_definitions(${name} PRIVATE FOVEAL_WITH_SM90=1)
  target_compile_options(
    ${name} PRIVATE -O1 -g1 -march=native -fvisibility=hidden -fno-strict-aliasing -fwrapv -w
                    -include cuda_language.h -ftrivial-auto-var-init=pattern
                    # For card/accesses.cc.
                    -fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0)
endfunction()

function(foveal_add_cuda_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PORTABLE;SM90;SM100")
  foveal_add_model_kernels(foveal_kernels ${arg_SM90} ${arg_SM100} ${arg_PORTABLE})
  # Of an inline function the linker keeps the first copy. The model's must not be checked; the kernels' must.
  target_link_libraries(${target} INTERFACE foveal_card)
  target_sources(${target} INTERFACE $<TARGET_OBJECTS:foveal_card> $<TARGET_OBJECTS:foveal_kernels>)
endfunction()

if(FOVEAL_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB check_sources CONFIGURE_DEPENDS ${model_folder}/checks/*.cu)
  foveal_add_model_kernels(foveal_model_checks ${check_sources})
  add_executable(foveal_model_tests $<TARGET_OBJECTS:foveal_card> $<TARGET_OBJECTS:foveal_model_checks>)
  target_link_libraries(foveal_model_tests PRIVATE Boost::context backtrace GTest::gmock GTest::gtest_main)
endif()

# Makes the build folder one to put on PYTHONPATH: the package's files, around this build's extension module.
function(foveal_make_model_package)
  set(package ${PROJECT_BINARY_DIR}/foveal)
  get_target_property(link_options _core LINK_OPTIONS)
  list(FILTER link_options EXCLUDE REGEX "-Wl,-s")  # Reports need the line numbers.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} LINK_OPTIONS "${link_options}")
  file(MAKE_DIRECTORY ${package})
  set(source ${PROJECT_SOURCE_DIR}/python/foveal)
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${source} ${source}/*.py ${source}/*/__init__.py)
  list(TRANSFORM entries REPLACE "/.*" "")
  foreach(entry IN LISTS entries)
    file(CREATE_LINK ${source}/${entry} ${package}/${entry} SYMBOLIC)
  endforeach()
endfunction()
