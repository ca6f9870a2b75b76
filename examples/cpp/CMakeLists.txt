cmake_minimum_required(VERSION 3.24)
project(foveal_example LANGUAGES CXX)

find_package(foveal REQUIRED)

add_executable(paged_decode paged_decode.cc)
target_link_libraries(paged_decode PRIVATE foveal::foveal)
