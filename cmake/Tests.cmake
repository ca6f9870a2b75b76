# The C++ tests, and the single-tile tests of the GPU primitives.
enable_testing()
find_package(GTest REQUIRED)

function(foveal_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,foveal> foveal_internal OpenMP::OpenMP_CXX GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

file(GLOB cpp_tests CONFIGURE_DEPENDS tests/cpp/*.cc)
if(cpp_tests)
  foveal_add_test(foveal_tests ${cpp_tests})
  target_compile_definitions(foveal_tests PRIVATE ${FOVEAL_BUILD_DEFINITIONS})
  target_link_libraries(foveal_tests PRIVATE foveal_highway GTest::gmock)
endif()

file(GLOB cuda_tests CONFIGURE_DEPENDS tests/cuda/*.cu)
if(cuda_tests AND FOVEAL_WITH_SM90)
  foveal_add_test(foveal_cuda_tests)
  foveal_add_cuda_sources(foveal_cuda_tests SM90 ${cuda_tests})
  # The binary is often copied to the machine that has the GPU.
  target_link_options(foveal_cuda_tests PRIVATE -static-libstdc++ -static-libgcc)
endif()
