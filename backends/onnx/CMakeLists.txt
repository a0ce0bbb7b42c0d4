shunter_library(onnx shunter_hal absl::function_ref ${CMAKE_DL_LIBS})
