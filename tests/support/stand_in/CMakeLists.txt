# Libraries that pass for NVIDIA's driver and for onnxruntime-gpu. See tests/support/card.py.
if(NOT TARGET shunter_cuda_headers)
  return()
endif()

add_library(stand_in_cuda MODULE driver.cc unsupported.cc)
# The first file overrides the second's weak symbols, which only the linker can do.
set_target_properties(stand_in_cuda PROPERTIES UNITY_BUILD OFF)
add_library(stand_in_onnxruntime MODULE onnxruntime.cc)
foreach(name cuda onnxruntime)
  target_include_directories(stand_in_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(stand_in_${name} PRIVATE shunter_cuda_headers ${CMAKE_DL_LIBS})
  set_target_properties(stand_in_${name} PROPERTIES OUTPUT_NAME ${name} SUFFIX .so.1
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/stand-in)
endforeach()
