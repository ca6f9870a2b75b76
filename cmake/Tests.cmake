# The C++ tests.
enable_testing()
find_package(GTest REQUIRED)

file(GLOB cpp_tests CONFIGURE_DEPENDS tests/cpp/*.cc)
add_executable(foveal_tests ${cpp_tests})
target_compile_definitions(foveal_tests PRIVATE ${FOVEAL_BUILD_DEFINITIONS})
target_link_libraries(foveal_tests PRIVATE foveal foveal_internal foveal_highway
                                           OpenMP::OpenMP_CXX GTest::gmock GTest::gtest_main)
add_test(NAME foveal_tests COMMAND foveal_tests)
