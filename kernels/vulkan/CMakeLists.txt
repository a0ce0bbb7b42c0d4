if(SHUNTER_CORE_ONLY)
  return()
endif()

find_program(GLSLC glslc REQUIRED)
set(outputs "")
foreach(type f16 bf16 f32 f64)
  string(TOUPPER ${type} macro)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/gemm_${type}.inc)
  add_custom_command(OUTPUT ${output}
    COMMAND ${GLSLC} --target-env=vulkan1.2 -O -Werror -mfmt=num -D${macro} -o ${output} gemm.comp
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    DEPENDS gemm.comp activation.glsl element.glsl VERBATIM)
  list(APPEND outputs ${output})
endforeach()
add_custom_target(generated_spirv DEPENDS ${outputs})
add_dependencies(generated_code generated_spirv)

shunter_library(vulkan_kernels)
add_dependencies(shunter_vulkan_kernels generated_spirv)
target_include_directories(shunter_vulkan_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
