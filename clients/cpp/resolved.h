// What a client must know to bind a call itself, and to return what the daemon's Invoke would.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shunter/types.h"
#include "shunter/v1/shunter.pb.h"

namespace shunter::client::internal {

struct Resolved : Resolution {
  // Takes the states and lengths from the entry point's signature.
  absl::Status Annotate(const v1::Module& module, const std::string& entry_point);

  // Cuts each of a call's results that has a length to that many rows.
  absl::Status Cut(std::span<Tensor> results) const;

  // The module's, and references that find it only while it has that id, or the same lengths.
  std::string id;
  std::string same_module;
  std::string same_lengths;
  // Why only gRPC can make the call, if so. The rest is then not to be used.
  absl::Status unsized;
  // "module/entry point".
  std::string label;
  // With no data.
  std::vector<Tensor> states;
  // As in shunter.v1.InvokeResponse.
  bool repeatable = false;
};

// The bytes in a tensor that the daemon has resolved.
uint64_t BytesOf(DataType type, std::span<const int64_t> shape);

// The room that it takes among others, so that the next has any parameter's alignment.
inline constexpr uint64_t kAlignment = 256;
inline uint64_t Padded(uint64_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace shunter::client::internal
