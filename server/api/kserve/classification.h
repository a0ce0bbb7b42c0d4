#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "shunter/v1/shunter.pb.h"

namespace shunter::api::kserve {

// Replaces `tensor` with its `count` highest elements, as the strings "VALUE:INDEX" or
// "VALUE:INDEX:LABEL". If it is `batched`, each row has its own.
absl::Status Classify(v1::Tensor& tensor, uint64_t count, bool batched,
                      std::span<const std::string> labels);

}  // namespace shunter::api::kserve
