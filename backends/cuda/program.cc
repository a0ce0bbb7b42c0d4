#include "backends/cuda/program.h"

#include "base/status.h"

namespace shunter::cuda {

absl::Status Program::Launch(const Step& step, const Frame& frame, const Target& target) const {
  if (step.prelude != nullptr) RETURN_IF_ERROR(step.prelude->Launch({}, 0, target));
  absl::InlinedVector<CUdeviceptr, 16> operands;
  for (const auto& [base, offset] : step.operands) {
    operands.push_back(offset + (base == Location::kAbsolute ? 0 : frame[base]));
  }
  const absl::Status status =
      step.action->Launch(operands, frame.back() + step.workspace_offset, target);
  return status.ok() ? status : WithContext(status, label + ": " + step.label);
}

absl::Status Program::LaunchAll(const Frame& frame, const Target& target) const {
  for (const Step& step : steps) RETURN_IF_ERROR(Launch(step, frame, target));
  return absl::OkStatus();
}

}  // namespace shunter::cuda
