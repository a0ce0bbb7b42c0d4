// Typed reads of the parameters of an inference request and of its tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "inference/grpc_service.pb.h"
#include "server/api/kserve/shared_memory.h"
#include "server/control/call.h"

namespace shunter::api::kserve {

using Parameters = google::protobuf::Map<std::string, inference::InferParameter>;

// Null if it is absent.
const inference::InferParameter* FindParameter(const Parameters& parameters, const char* name);

// Each gives `absent` if there is no such parameter, and fails if it has another type.
absl::StatusOr<uint64_t> ReadCount(const Parameters& parameters, const char* name,
                                   uint64_t absent = 0);
absl::StatusOr<bool> ReadFlag(const Parameters& parameters, const char* name, bool absent = false);

// Nothing, if the request is no part of one. As in Triton, an id of 0 or "" is none.
absl::StatusOr<std::optional<control::Sequence>> ReadSequence(const Parameters& parameters);

// The shared memory that a tensor names, if any.
absl::StatusOr<std::optional<RegionRange>> ReadRegionRange(const Parameters& parameters,
                                                           const Regions& regions);

}  // namespace shunter::api::kserve
