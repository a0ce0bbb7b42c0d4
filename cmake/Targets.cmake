# Each folder is one target, made of the .cc files in it.

# What a user runs, without the tests and benchmarks.
add_custom_target(programs)

function(shunter_folder_sources result)
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# shunter_library(NAME DEPENDENCY...): the folder, less main.cc, as the library shunter_NAME.
function(shunter_library name)
  shunter_folder_sources(sources)
  if(sources)
    add_library(shunter_${name} STATIC ${sources})
    set(scope PUBLIC)
  else()
    add_library(shunter_${name} INTERFACE)
    set(scope INTERFACE)
  endif()
  target_include_directories(shunter_${name} ${scope} $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_link_libraries(shunter_${name} ${scope} ${ARGN})
endfunction()

# shunter_program(NAME DEPENDENCY...): the folder's main.cc as an installed program.
function(shunter_program name)
  add_executable(${name} main.cc)
  target_compile_definitions(${name} PRIVATE SHUNTER_VERSION="${PROJECT_VERSION}")
  target_link_libraries(${name} PRIVATE ${ARGN})
  add_dependencies(programs ${name})
  install(TARGETS ${name})
endfunction()

# shunter_test(NAME LABEL DEPENDENCY...): the folder as the GoogleTest program NAME_test. `./dev test`
# picks tests by LABEL: unit (also run under sanitizers), integration or gpu.
function(shunter_test name label)
  shunter_folder_sources(sources)
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  # Tests spend their time in the compiler, not in their own code.
  target_compile_options(${name}_test PRIVATE -O0)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 600
    ENVIRONMENT "TSAN_OPTIONS=halt_on_error=1 suppressions='${PROJECT_SOURCE_DIR}/tests/tsan.supp'")
endfunction()

# Adds every folder below this one that has a CMakeLists.txt.
function(shunter_add_folders)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()
