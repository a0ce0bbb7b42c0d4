#include "server/api/kserve/parameters.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::api::kserve {
namespace {

std::string Show(const inference::InferParameter& value) {
  if (value.has_bool_param()) return value.bool_param() ? "true" : "false";
  if (value.has_int64_param()) return absl::StrCat(value.int64_param());
  if (value.has_uint64_param()) return absl::StrCat(value.uint64_param());
  if (value.has_double_param()) return absl::StrCat("the float ", value.double_param());
  return value.has_string_param() ? Quote(value.string_param()) : "empty";
}

absl::Status Mistyped(const char* name, const inference::InferParameter& value,
                      const char* expected) {
  return absl::InvalidArgumentError(
      absl::StrCat("the parameter \"", name, "\" is ", Show(value), ", expected ", expected));
}

}  // namespace

const inference::InferParameter* FindParameter(const Parameters& parameters, const char* name) {
  if (parameters.empty()) return nullptr;
  const auto found = parameters.find(name);
  return found == parameters.end() ? nullptr : &found->second;
}

absl::StatusOr<uint64_t> ReadCount(const Parameters& parameters, const char* name,
                                   uint64_t absent) {
  const inference::InferParameter* value = FindParameter(parameters, name);
  if (value == nullptr) return absent;
  if (value->has_uint64_param()) return value->uint64_param();
  if (value->has_int64_param() && value->int64_param() >= 0) return value->int64_param();
  return Mistyped(name, *value, "an integer that is not negative");
}

absl::StatusOr<bool> ReadFlag(const Parameters& parameters, const char* name, bool absent) {
  const inference::InferParameter* value = FindParameter(parameters, name);
  if (value == nullptr) return absent;
  if (value->has_bool_param()) return value->bool_param();
  return Mistyped(name, *value, "true or false");
}

absl::StatusOr<std::optional<control::Sequence>> ReadSequence(const Parameters& parameters) {
  control::Sequence sequence = {.origin = control::Sequence::Origin::kKServeNumber};
  ASSIGN_OR_RETURN(sequence.start, ReadFlag(parameters, "sequence_start"));
  ASSIGN_OR_RETURN(sequence.end, ReadFlag(parameters, "sequence_end"));
  const inference::InferParameter* id = FindParameter(parameters, "sequence_id");
  if (id != nullptr && id->has_string_param()) {
    sequence.origin = control::Sequence::Origin::kKServeText;
    sequence.id = id->string_param();
  } else if (id != nullptr) {
    const absl::StatusOr<uint64_t> number = ReadCount(parameters, "sequence_id");
    if (!number.ok()) {
      return Mistyped("sequence_id", *id, "a string, or an integer that is not negative");
    }
    if (*number != 0) sequence.id = absl::StrCat(*number);
  }
  if (sequence.id.empty() && !sequence.start && !sequence.end) return std::nullopt;
  return sequence;
}

absl::StatusOr<std::optional<RegionRange>> ReadRegionRange(const Parameters& parameters,
                                                           const Regions& regions) {
  const inference::InferParameter* name = FindParameter(parameters, "shared_memory_region");
  const bool sized = FindParameter(parameters, "shared_memory_byte_size") != nullptr;
  if (name == nullptr && !sized && FindParameter(parameters, "shared_memory_offset") == nullptr) {
    return std::nullopt;
  }
  if (name == nullptr || !sized) {
    return absl::InvalidArgumentError(
        "shared memory needs both the parameters \"shared_memory_region\" and "
        "\"shared_memory_byte_size\"");
  }
  if (!name->has_string_param()) return Mistyped("shared_memory_region", *name, "a string");
  ASSIGN_OR_RETURN(const uint64_t size, ReadCount(parameters, "shared_memory_byte_size"));
  ASSIGN_OR_RETURN(const uint64_t offset, ReadCount(parameters, "shared_memory_offset"));
  ASSIGN_OR_RETURN(RegionRange range, regions.Find(name->string_param(), offset, size));
  return range;
}

}  // namespace shunter::api::kserve
