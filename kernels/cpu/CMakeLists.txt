shunter_library(cpu_kernels)
# Loops that choose between values vectorise only if working out both can raise no trap.
target_compile_options(shunter_cpu_kernels PRIVATE -fno-trapping-math -ffp-contract=fast)
if(NOT SHUNTER_SANITIZE)
  target_compile_options(shunter_cpu_kernels PRIVATE -O3)
endif()
