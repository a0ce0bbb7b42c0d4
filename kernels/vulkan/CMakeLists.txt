if(SHUNTER_CORE_ONLY)
  return()
endif()

find_program(GLSLC glslc REQUIRED)
set(outputs "")
# Compiles `source`, with any further flags, into `name`.inc.
macro(embed_spirv name source)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc)
  add_custom_command(OUTPUT ${output}
    COMMAND ${GLSLC} --target-env=vulkan1.2 -O -Werror -mfmt=num ${ARGN} -o ${output} ${source}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    DEPENDS ${source} activation.glsl constants.glsl element.glsl VERBATIM)
  list(APPEND outputs ${output})
endmacro()

foreach(type f16 bf16 f32 f64)
  string(TOUPPER ${type} macro)
  embed_spirv(gemm_${type} gemm.comp -D${macro})
endforeach()
foreach(a false true)
  foreach(b false true)
    embed_spirv(matrix_gemm_${a}_${b} matrix_gemm.comp -DF16 -DA_BY_TERMS=${a} -DB_BY_TERMS=${b})
  endforeach()
endforeach()
embed_spirv(clamp_counts clamp_counts.comp)
add_custom_target(generated_spirv DEPENDS ${outputs})
add_dependencies(generated_code generated_spirv)

shunter_library(vulkan_kernels)
add_dependencies(shunter_vulkan_kernels generated_spirv)
target_include_directories(shunter_vulkan_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
