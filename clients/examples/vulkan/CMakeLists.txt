find_library(VULKAN_LIBRARY vulkan)
if(NOT VULKAN_LIBRARY)
  return()
endif()

set(shaders "")
foreach(name draw add)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc)
  add_custom_command(OUTPUT ${output}
    COMMAND ${GLSLC} --target-env=vulkan1.2 -O -Werror -mfmt=num -o ${output} ${name}.comp
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    DEPENDS ${name}.comp VERBATIM)
  list(APPEND shaders ${output})
endforeach()
add_custom_target(generated_example_spirv DEPENDS ${shaders})
add_dependencies(generated_code generated_example_spirv)

shunter_library(example_renderer shunter_client_vulkan ${VULKAN_LIBRARY})
add_dependencies(shunter_example_renderer generated_example_spirv)
target_include_directories(shunter_example_renderer PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_executable(shunter-example-vulkan main.cc)
target_link_libraries(shunter-example-vulkan PRIVATE shunter_example_renderer)
