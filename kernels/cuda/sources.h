// The CUDA kernels are built into the program as text and compiled for the card at run time, so
// building needs no CUDA compiler.
#pragma once

#include <string_view>

namespace shunter::cuda {

// The contents of a .cu, .cuh or .ptx file in this folder, or null if there is no such file.
const char* KernelText(std::string_view file);

}  // namespace shunter::cuda
