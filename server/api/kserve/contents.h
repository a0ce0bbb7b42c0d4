// Inputs that a gRPC client sends as lists of numbers or strings, not as raw bytes.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "inference/grpc_service.pb.h"

namespace shunter::api::kserve {

uint64_t CountContents(const inference::InferTensorContents& contents);

// The dense bytes of `contents`: a view of it where it has that form already, or else of `storage`.
absl::StatusOr<std::string_view> DecodeContents(const inference::InferTensorContents& contents,
                                                DataType type, std::string& storage);

}  // namespace shunter::api::kserve
