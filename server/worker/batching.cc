#include "server/worker/batching.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shunter::worker {
namespace {

// Zero unless every input has the same first axis.
int64_t CountRows(const module::CallLayout& layout) {
  const auto first = [](const module::TensorLayout& input) {
    return input.shape.empty() ? 0 : input.shape.front();
  };
  const int64_t rows = layout.inputs.empty() ? 0 : first(layout.inputs.front());
  const auto agrees = [&](const auto& input) { return first(input) == rows; };
  return std::ranges::all_of(layout.inputs, agrees) ? rows : 0;
}

}  // namespace

Batching Batching::From(const internal::Policy& given, const hal::Capabilities& capabilities,
                        bool has_onnx) {
  const uint32_t max_rows = std::max(given.max_rows(), 1U);
  const bool model_lanes = has_onnx && capabilities.model_lanes > 0;
  // There each instance is a copy of the model.
  const uint32_t instances =
      model_lanes ? std::clamp(given.instances(), 1U, capabilities.model_lanes) : given.instances();
  if (instances == 0 && max_rows == 1) {
    return {std::make_shared<scheduler::Membership>(
        std::make_shared<scheduler::Policy>(kInstancesInSteps))};
  }
  std::set<uint32_t> sizes(given.preferred_rows().begin(), given.preferred_rows().end());
  sizes.insert(max_rows);
  const uint32_t enough_rows = *sizes.begin();
  for (uint32_t rows = 2; rows < max_rows; rows *= 2) sizes.insert(rows);
  sizes.erase(1);
  // One batch fills a CPU's cores. A GPU has the next one's transfers to do meanwhile.
  const uint32_t usual = capabilities.chains_work ? 2 : 1;
  const scheduler::Policy policy = {.instances = instances == 0 ? usual : instances,
                                    .max_rows = max_rows,
                                    .enough_rows = enough_rows,
                                    .delay = std::chrono::microseconds(given.delay_microseconds())};
  const auto shared = std::make_shared<scheduler::Policy>(policy);
  return {std::make_shared<scheduler::Membership>(shared),
          shared,
          {sizes.begin(), sizes.end()},
          model_lanes};
}

std::shared_ptr<const scheduler::Membership> Batching::Join(const module::EntryPoint& entry_point,
                                                            const ValidCall& call) const {
  if (!policy) return nullptr;
  auto membership = std::make_shared<scheduler::Membership>(policy);
  membership->takes_model_lane = model_lanes && entry_point.onnx();
  const int64_t rows = CountRows(call.layout);
  if (rows < 1 || policy->max_rows <= 1 ||
      !(entry_point.onnx() || entry_point.FindRowDimension())) {
    return membership;
  }
  membership->rows = std::min<int64_t>(rows, UINT32_MAX);
  if (rows >= policy->max_rows) return membership;
  std::string& key = membership->key = entry_point.manifest().name();
  for (const module::TensorLayout& input : call.layout.inputs) {
    absl::StrAppend(&key, "\n", absl::StrJoin(input.shape.begin() + 1, input.shape.end(), ","));
  }
  for (const hal::ModelTensor& output : call.model_call.outputs) {
    absl::StrAppend(&key, "\n", output.name);
  }
  return membership;
}

}  // namespace shunter::worker
