# A project outside Shunter's build, as a user would write it. test_cpp_package.py builds it.
cmake_minimum_required(VERSION 3.25)
project(Consumer LANGUAGES C CXX)

find_package(Shunter 0.1 REQUIRED)
add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE Shunter::client)
add_executable(host host.cc)
target_link_libraries(host PRIVATE Shunter::client)
