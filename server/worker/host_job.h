#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/clock.h"
#include "base/data_type.h"
#include "server/worker/loans.h"

namespace shunter::worker {

// The tensors of one host call, in host memory. What lies between them may be another client's.
struct HostJob {
  struct Tensor {
    DataType type = DataType::kUnspecified;
    Shape shape;
    uint64_t offset = 0;
    uint64_t size = 0;
    bool written = false;
  };

  std::span<std::byte> BytesOf(const Tensor& tensor) const {
    return memory->pages.bytes().subspan(tensor.offset, tensor.size);
  }
  hal::Span SpanOf(const Tensor& tensor) const {
    return {memory->memory.get(), tensor.offset, tensor.size};
  }

  // Those that are only read come first.
  std::vector<Tensor> tensors;
  uint64_t size = 0;
  Loans::Loan memory;
  Duration timeout = {};
};

}  // namespace shunter::worker
