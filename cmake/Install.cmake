# `cmake --install`, for find_package(foveal).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
install(TARGETS foveal EXPORT foveal-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/foveal TYPE INCLUDE)
install(EXPORT foveal-targets NAMESPACE foveal:: DESTINATION ${config_folder})

configure_file(cmake/foveal-config.cmake.in foveal-config.cmake @ONLY)
write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/foveal-config.cmake
              ${PROJECT_BINARY_DIR}/foveal-config-version.cmake DESTINATION ${config_folder})
