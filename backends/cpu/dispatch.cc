#include "backends/cpu/dispatch.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace shunter::cpu {
namespace {

shunter_argument ToAbi(const hal::Argument& argument, TiledGemm::Locate locate) {
  shunter_argument result = {};
  if (const auto* buffer = std::get_if<hal::BufferArgument>(&argument)) {
    result.buffer = {locate(buffer->range), buffer->range.size};
  } else if (const auto* i32 = std::get_if<int32_t>(&argument)) {
    result.i32 = *i32;
  } else if (const auto* i64 = std::get_if<int64_t>(&argument)) {
    result.i64 = *i64;
  } else if (const auto* f32 = std::get_if<float>(&argument)) {
    result.f32 = *f32;
  } else if (const auto* f64 = std::get_if<double>(&argument)) {
    result.f64 = *f64;
  }
  return result;
}

}  // namespace

uint64_t CountWorkgroups(const hal::Dispatch& dispatch) {
  return uint64_t{dispatch.grid[0]} * dispatch.grid[1] * dispatch.grid[2];
}

BoundDispatch::BoundDispatch(const hal::Dispatch& dispatch, const hal::Resources& resources,
                             TiledGemm::Locate locate)
    : kernel_(static_cast<const LoadedKernel&>(*resources.kernels[dispatch.kernel])),
      grid_(dispatch.grid) {
  for (const hal::Argument& argument : dispatch.arguments)
    arguments_.push_back(ToAbi(argument, locate));
  if (!dispatch.counts) return;
  const std::byte* counts = locate(*dispatch.counts);
  for (size_t axis = 0; axis < dispatch.counts->size / sizeof(int32_t); ++axis) {
    int32_t count = 0;
    std::memcpy(&count, counts + axis * sizeof count, sizeof count);
    grid_[axis] = std::clamp<int64_t>(count, 0, grid_[axis]);
  }
}

absl::Status BoundDispatch::Run(uint64_t begin, uint64_t end) const {
  shunter_call call = {.abi_version = SHUNTER_ABI_VERSION,
                       .argument_count = static_cast<uint32_t>(arguments_.size()),
                       .arguments = arguments_.data(),
                       .grid = {grid_[0], grid_[1], grid_[2]}};
  call.workgroup[0] = begin % call.grid[0];
  call.workgroup[1] = begin / call.grid[0] % call.grid[1];
  call.workgroup[2] = begin / call.grid[0] / call.grid[1];
  for (; begin < end; ++begin) {
    if (const int32_t code = kernel_.function(&call); code != 0) {
      return absl::AbortedError(absl::StrCat("kernel ", Quote(kernel_.name), " returned error ",
                                             code, " in workgroup [",
                                             absl::StrJoin(call.workgroup, ","), "]"));
    }
    for (int axis = 0; axis < 3 && ++call.workgroup[axis] == call.grid[axis]; ++axis) {
      call.workgroup[axis] = 0;
    }
  }
  return absl::OkStatus();
}

}  // namespace shunter::cpu
