// The limits of the KServe protocol layer. docs/limits.md lists them for users.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace shunter::api::kserve {

// More than this is not copied on a thread that other requests are waiting for.
inline constexpr uint64_t kLargestQuickCopy = 256 << 10;

inline constexpr size_t kMaxRegions = 4096;
// A region's name, and its key.
inline constexpr size_t kMaxRegionNameLength = 255;
// Over all requests: inputs that have been copied out of regions.
inline constexpr uint64_t kMaxRegionInputBytes = uint64_t{4} << 30;

// Per stream: requests that have been read and whose answers have not been sent. At either limit
// the stream is not read.
inline constexpr size_t kMaxStreamRequests = 256;
inline constexpr uint64_t kMaxStreamBytes = uint64_t{256} << 20;

// A configuration sent with a load, and the body of any HTTP request but an inference.
inline constexpr uint64_t kMaxControlBytes = 1 << 20;

inline constexpr size_t kMaxHttpConnections = 1024;
inline constexpr uint64_t kMaxHttpHeaderBytes = 64 << 10;
// Over all connections, once inflated.
inline constexpr uint64_t kMaxHttpBodyBytes = uint64_t{4} << 30;
// Between requests.
inline constexpr std::chrono::seconds kHttpIdleTime{600};
// For all of a request's headers, and then for any progress with its body or its response.
inline constexpr std::chrono::seconds kHttpStallTime{30};

inline constexpr int kMaxJsonDepth = 32;
// In a JSON request: its inputs, and its outputs.
inline constexpr int kMaxJsonTensors = 4096;
inline constexpr int kMaxJsonRank = 32;

}  // namespace shunter::api::kserve
