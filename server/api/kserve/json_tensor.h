// A tensor's elements as a JSON array.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "server/api/kserve/json_reader.h"

namespace shunter::api::kserve {

// Reads an array, flat or nested, as dense bytes. Fails once they are more than `room`, which is
// what is left of control::kMaxMessageBytes.
absl::StatusOr<std::string> ReadTensor(JsonReader& reader, DataType type,
                                       std::span<const int64_t> shape, uint64_t room);

// Appends a flat array. Fails once `json` is longer than control::kMaxMessageBytes.
absl::Status WriteTensor(DataType type, std::string_view data, std::string& json);

}  // namespace shunter::api::kserve
