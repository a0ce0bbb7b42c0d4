#pragma once

#include <filesystem>

#include "backends/cuda/cublaslt.h"
#include "backends/cuda/cudnn.h"
#include "backends/cuda/jit.h"

namespace shunter::cuda {

// What library calls are made from. Each part is opened at its first use, and outlives the
// operators that it makes.
struct Toolbox {
  explicit Toolbox(const Card& card, const std::filesystem::path& cache_directory = {})
      : card(card), jit(card, cache_directory) {}

  const Card& card;
  Jit jit;
  CublasLt cublaslt;
  Cudnn cudnn;
};

}  // namespace shunter::cuda
