#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cuda/problem.h"

namespace shunter::cuda {

// The version of cuBLASLt, which this opens, or 0 if it is missing.
size_t CublasLtVersion();

// Matrix products through cuBLASLt. Thread-safe.
class CublasLt {
 public:
  // Candidates that do the whole of a gemm in one library call.
  Candidates Build(const Operands& operands, double alpha, const std::string& wanted);

 private:
  std::mutex mutex_;
  std::shared_ptr<void> handle_;
};

}  // namespace shunter::cuda
