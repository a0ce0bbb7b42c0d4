# CMake's own CUDA support does not know the layout of NVIDIA's wheels, so nvcc is called directly.
find_program(nvcc nvcc NO_CACHE)
if(NOT nvcc OR NOT TARGET shunter_cuda_headers)
  return()
endif()
get_filename_component(toolkit ${nvcc} REALPATH)
get_filename_component(toolkit ${toolkit}/../.. ABSOLUTE)
find_library(runtime cudart_static HINTS ${toolkit} PATH_SUFFIXES lib64 lib NO_CACHE)
if(NOT runtime)
  return()
endif()

add_custom_command(
  OUTPUT kernels.o
  COMMAND ${nvcc} -c -O2 -Xcompiler=-fPIC ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o kernels.o
  DEPENDS kernels.cu kernels.h)
add_executable(shunter-example-cuda-stream main.cc kernels.o)
target_link_libraries(shunter-example-cuda-stream PRIVATE shunter_client shunter_cuda_headers ${runtime})
