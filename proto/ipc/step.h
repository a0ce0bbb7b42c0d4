// Writes and reads a client's records, as ring_layout.h lays them out.
#pragma once

#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "proto/ipc/ring_layout.h"
#include "shunter/v1/shunter.pb.h"

namespace shunter::ipc {

struct Step {
  using Points = absl::InlinedVector<StepPoint, 2>;

  // `record` outlives the result.
  static absl::StatusOr<Step> Parse(std::string_view record);

  // The header's counts follow from the points, of which there are fewer than 65,536 each.
  void WriteTo(std::string& record) const;

  // What a submission would be over gRPC.
  absl::StatusOr<v1::Submission> ToSubmission() const;

  StepHeader header = {};
  Points waits;
  Points signals;
  std::string_view payload;
};

}  // namespace shunter::ipc
