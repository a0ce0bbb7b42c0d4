// The model repository's limits. docs/limits.md lists them for users.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace shunter::serving {

inline constexpr size_t kMaxModels = 4096;
// Serving at once, of one model.
inline constexpr size_t kMaxVersions = 64;
inline constexpr size_t kMaxFolderEntries = 65536;
inline constexpr uint64_t kMaxConfigBytes = 4 << 20;
inline constexpr uint64_t kMaxLabelBytes = 64 << 20;
inline constexpr int64_t kMaxLabels = 1 << 20;

inline constexpr int32_t kMaxBatchSize = 65536;
inline constexpr int kMaxPreferredSizes = 32;
inline constexpr uint64_t kMaxDelayMicroseconds = 86'400'000'000;
inline constexpr uint64_t kMaxSequenceIdleMicroseconds = 86'400'000'000;
// On one device.
inline constexpr uint32_t kMaxInstances = 64;

inline constexpr int kMaxSteps = 256;
// Of ensembles within ensembles.
inline constexpr size_t kMaxNesting = 8;

// Of one sample.
inline constexpr uint64_t kMaxWarmupBytes = uint64_t{1} << 30;
inline constexpr uint32_t kMaxWarmupCount = 10'000;
// Of one call.
inline constexpr std::chrono::seconds kMaxWarmupTime(600);

}  // namespace shunter::serving
