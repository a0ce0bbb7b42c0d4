#include "server/worker/durations.h"

#include <utility>

#include "absl/hash/hash.h"

namespace shunter::worker {

std::shared_ptr<Durations::ByPriority> Durations::Find(uint64_t module,
                                                       const module::EntryPoint& entry_point,
                                                       const module::CallLayout& layout) {
  size_t key = absl::HashOf(module, entry_point.label(), layout.dimensions);
  // An ONNX model's axes need not have names.
  for (const module::TensorLayout& input : layout.inputs) key = absl::HashOf(key, input.shape);
  if (const auto found = newer_.find(key); found != newer_.end()) return found->second;
  auto old = older_.extract(key);
  if (newer_.size() == kKept) older_ = std::exchange(newer_, {});
  return newer_[key] = old ? std::move(old.mapped()) : std::make_shared<ByPriority>();
}

}  // namespace shunter::worker
