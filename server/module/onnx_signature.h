// The signature of an ONNX model, whose axes are declarations and not expressions: a number, a
// name, or "?". Only the numbers bind a caller. The names let most outputs' shapes be foreseen.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "server/module/entry_point.h"

namespace shunter::module {

// The whole of a shape that declares no rank.
inline constexpr std::string_view kAnyRank = "...";

bool HasRank(const shunter::v1::Parameter& parameter);

// The extent of an axis that is a plain number.
std::optional<int64_t> FixedExtent(std::string_view axis);

// The checks of VerifyManifest for an entry point with `onnx`.
absl::Status VerifyOnnxEntryPoint(const v1::Manifest& manifest, const v1::EntryPoint& entry_point);

bool Accepts(const shunter::v1::Parameter& input, const GivenTensor& given);

// Fills in `layout`, whose `given` is set, from inputs that are accepted.
absl::Status LayOutOnnx(const v1::EntryPoint& entry_point, std::span<const GivenTensor> inputs,
                        CallLayout& layout);

}  // namespace shunter::module
