# What the wheel holds besides the Python sources. pip builds this folder: see pyproject.toml.
cmake_minimum_required(VERSION 3.25)
project(ShunterWheel LANGUAGES NONE)

set(SHUNTER_BUILD "" CACHE PATH "A finished build to take the programs from. If empty, one is made")
set(SHUNTER_NOTICES "" CACHE FILEPATH "The licences of the libraries that will be bundled")
get_filename_component(root ../.. ABSOLUTE)

if(NOT SHUNTER_BUILD)
  include(ExternalProject)
  # As deep in the tree as `./dev`'s build, and with its flags, so that ccache serves both.
  set(SHUNTER_BUILD ${root}/build/pip)
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/cuda_headers.py
                  OUTPUT_VARIABLE headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  ExternalProject_Add(programs
    SOURCE_DIR ${root} BINARY_DIR ${SHUNTER_BUILD} LIST_SEPARATOR |
    CMAKE_ARGS -DSHUNTER_TESTS=OFF -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
               -DPython3_EXECUTABLE=${Python_EXECUTABLE} -DSHUNTER_CUDA_INCLUDE_DIRS=${headers}
               -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
    BUILD_COMMAND ${CMAKE_COMMAND} --build . --target programs --parallel ${cores}
    USES_TERMINAL_BUILD ON INSTALL_COMMAND "")
endif()

foreach(program shunter shunterd shunter-worker shunter-module)
  install(PROGRAMS ${SHUNTER_BUILD}/bin/${program} DESTINATION shunter/bin)
endforeach()
install(PROGRAMS ${SHUNTER_BUILD}/python/shunter/_native.abi3.so DESTINATION shunter)
install(FILES _shunter_programs.py DESTINATION .)
install(DIRECTORY ${root}/clients/examples/digits DESTINATION shunter/examples PATTERN __pycache__ EXCLUDE)
if(SHUNTER_NOTICES)
  install(FILES ${SHUNTER_NOTICES} DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
endif()
