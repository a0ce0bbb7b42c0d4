// The limits of the module format. docs/module-format.md lists them for users.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shunter::module {

inline constexpr uint64_t kMaxManifestSize = uint64_t{32} << 20;
// Of a file, a tensor, a buffer or a call's scratch. Sums of a few such sizes cannot overflow.
inline constexpr int64_t kMaxBytes = int64_t{1} << 48;

inline constexpr size_t kMaxPublicNameLength = 128;
inline constexpr size_t kMaxTextLength = 1024;
inline constexpr size_t kMaxExpressionLength = 4096;
inline constexpr int kMaxExpressionDepth = 128;

inline constexpr int kMaxWeights = 32768;
inline constexpr int kMaxKernels = 16384;
inline constexpr int kMaxCodesPerKernel = 32;
inline constexpr int kMaxEntryPoints = 256;
inline constexpr int kMaxFunctions = 1024;
inline constexpr int kMaxImports = 256;
inline constexpr int kMaxDimensions = 32;
// Inputs and outputs are counted separately.
inline constexpr int kMaxParameters = 256;
inline constexpr int kMaxPrograms = 64;
inline constexpr int kMaxScratchBuffers = 65536;
inline constexpr int kMaxRequirements = 4096;
inline constexpr int kMaxCommands = 65536;
inline constexpr int kMaxArguments = 256;
// Per program.
inline constexpr int kMaxVariables = 256;
inline constexpr uint32_t kMaxKeptBuffers = 1024;
inline constexpr size_t kMaxHooks = 256;
// Each of a module's calls counts its function's hooks and their tensors.
inline constexpr int64_t kMaxHookParts = 1 << 22;
// What a hook promises of its tensors.
inline constexpr uint32_t kHookAlignment = 16;
// Of `if`, `while` and splices, as they are written within each other.
inline constexpr int kMaxNesting = 16;
// Of the functions and splices that are under way at once.
inline constexpr int kMaxCallDepth = 32;
// Of a host call. Its tensors are counted together.
inline constexpr int kMaxHostTensors = 64;
inline constexpr uint64_t kMaxHostBytes = uint64_t{1} << 30;
inline constexpr uint32_t kDefaultHostMilliseconds = 10'000;
inline constexpr uint32_t kMaxHostMilliseconds = 3'600'000;
// An entry point's files and callbacks.
inline constexpr size_t kMaxAttachments = 64;
// A longer tile chain is cut in two.
inline constexpr size_t kMaxChainBuffers = 256;

inline constexpr int64_t kMaxGridAxis = INT32_MAX;
inline constexpr int64_t kMaxWorkgroups = int64_t{1} << 48;
inline constexpr uint32_t kMaxBlockThreads = 1024;
inline constexpr uint32_t kMaxClusterBlocks = 16;
inline constexpr uint32_t kMaxSharedBytes = 1 << 20;
inline constexpr size_t kMaxSpirvBytes = 16 << 20;
// Of a convolution's stride, padding, dilation and groups.
inline constexpr int64_t kMaxConvolutionSetting = INT32_MAX;

}  // namespace shunter::module
