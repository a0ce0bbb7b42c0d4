// Which forms of a kernel a card can be given.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "backends/hal/kernel.h"

namespace shunter::cuda {

// The forms that run on `architecture` (90 for sm_90), best first: cubins before PTX, then newer
// before older.
std::vector<const hal::KernelCode*> RankForms(const hal::KernelSource& source, int architecture);

// The driver takes a cubin with no size, so its tables must be known to lie within it.
absl::Status CheckCubin(std::span<const std::byte> bytes);

}  // namespace shunter::cuda
