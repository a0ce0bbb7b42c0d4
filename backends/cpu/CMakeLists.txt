# oneDNN's own CMake package asks for OpenCL's headers, which nothing here uses.
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)

shunter_library(cpu shunter_hal shunter_onnx shunter_cpu_kernels shunter_log absl::cleanup
                absl::function_ref PkgConfig::hwloc ${DNNL_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(shunter_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
