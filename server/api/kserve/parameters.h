// Typed reads of the parameters of an inference request and of its tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "inference/grpc_service.pb.h"
#include "server/api/kserve/shared_memory.h"

namespace shunter::api::kserve {

using Parameters = google::protobuf::Map<std::string, inference::InferParameter>;

// Null if it is absent.
const inference::InferParameter* FindParameter(const Parameters& parameters, const char* name);

// Each gives `absent` if there is no such parameter, and fails if it has another type.
absl::StatusOr<uint64_t> ReadCount(const Parameters& parameters, const char* name,
                                   uint64_t absent = 0);
absl::StatusOr<bool> ReadFlag(const Parameters& parameters, const char* name, bool absent = false);

// The shared memory that a tensor names, if any.
absl::StatusOr<std::optional<RegionRange>> ReadRegionRange(const Parameters& parameters,
                                                           const Regions& regions);

}  // namespace shunter::api::kserve
