// The part of ONNX Runtime's C interface that Shunter calls. Its wheel has the library and no
// header, so these are declared here. The interface is a table of functions that only ever grows,
// and tests/serving checks each place and type below against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtCUDAProviderOptionsV2;
struct OrtEnv;
struct OrtMemoryInfo;
struct OrtRunOptions;
struct OrtSession;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtThreadingOptions;
struct OrtValue;

// X(place, name, result, parameters...). Enumerations are int.
#define SHUNTER_ONNX_FUNCTIONS(X)                                                                  \
  X(1, GetErrorCode, int, const OrtStatus*)                                                        \
  X(2, GetErrorMessage, const char*, const OrtStatus*)                                             \
  X(6, DisableTelemetryEvents, OrtStatus*, const OrtEnv*)                                          \
  X(8, CreateSessionFromArray, OrtStatus*, const OrtEnv*, const void*, size_t,                     \
    const OrtSessionOptions*, OrtSession**)                                                        \
  X(9, Run, OrtStatus*, OrtSession*, const OrtRunOptions*, const char* const*,                     \
    const OrtValue* const*, size_t, const char* const*, size_t, OrtValue**)                        \
  X(10, CreateSessionOptions, OrtStatus*, OrtSessionOptions**)                                     \
  X(22, SetSessionLogSeverityLevel, OrtStatus*, OrtSessionOptions*, int)                           \
  X(24, SetIntraOpNumThreads, OrtStatus*, OrtSessionOptions*, int)                                 \
  X(48, CreateTensorAsOrtValue, OrtStatus*, OrtAllocator*, const int64_t*, size_t, int,            \
    OrtValue**)                                                                                    \
  X(49, CreateTensorWithDataAsOrtValue, OrtStatus*, const OrtMemoryInfo*, void*, size_t,           \
    const int64_t*, size_t, int, OrtValue**)                                                       \
  X(51, GetTensorMutableData, OrtStatus*, OrtValue*, void**)                                       \
  X(53, GetStringTensorDataLength, OrtStatus*, const OrtValue*, size_t*)                           \
  X(54, GetStringTensorContent, OrtStatus*, const OrtValue*, void*, size_t, size_t*, size_t)       \
  X(60, GetTensorElementType, OrtStatus*, const OrtTensorTypeAndShapeInfo*, int*)                  \
  X(61, GetDimensionsCount, OrtStatus*, const OrtTensorTypeAndShapeInfo*, size_t*)                 \
  X(62, GetDimensions, OrtStatus*, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)             \
  X(65, GetTensorTypeAndShape, OrtStatus*, const OrtValue*, OrtTensorTypeAndShapeInfo**)           \
  X(68, CreateMemoryInfo, OrtStatus*, const char*, int, int, int, OrtMemoryInfo**)                 \
  X(69, CreateCpuMemoryInfo, OrtStatus*, int, int, OrtMemoryInfo**)                                \
  X(78, GetAllocatorWithDefaultOptions, OrtStatus*, OrtAllocator**)                                \
  X(92, ReleaseEnv, void, OrtEnv*)                                                                 \
  X(93, ReleaseStatus, void, OrtStatus*)                                                           \
  X(94, ReleaseMemoryInfo, void, OrtMemoryInfo*)                                                   \
  X(95, ReleaseSession, void, OrtSession*)                                                         \
  X(96, ReleaseValue, void, OrtValue*)                                                             \
  X(99, ReleaseTensorTypeAndShapeInfo, void, OrtTensorTypeAndShapeInfo*)                           \
  X(100, ReleaseSessionOptions, void, OrtSessionOptions*)                                          \
  X(119, CreateEnvWithGlobalThreadPools, OrtStatus*, int, const char*, const OrtThreadingOptions*, \
    OrtEnv**)                                                                                      \
  X(120, DisablePerSessionThreads, OrtStatus*, OrtSessionOptions*)                                 \
  X(121, CreateThreadingOptions, OrtStatus*, OrtThreadingOptions**)                                \
  X(122, ReleaseThreadingOptions, void, OrtThreadingOptions*)                                      \
  X(125, GetAvailableProviders, OrtStatus*, char***, int*)                                         \
  X(126, ReleaseAvailableProviders, OrtStatus*, char**, int)                                       \
  X(147, SetGlobalIntraOpNumThreads, OrtStatus*, OrtThreadingOptions*, int)                        \
  X(148, SetGlobalInterOpNumThreads, OrtStatus*, OrtThreadingOptions*, int)                        \
  X(204, SessionOptionsAppendExecutionProvider_CUDA_V2, OrtStatus*, OrtSessionOptions*,            \
    const OrtCUDAProviderOptionsV2*)                                                               \
  X(205, CreateCUDAProviderOptions, OrtStatus*, OrtCUDAProviderOptionsV2**)                        \
  X(206, UpdateCUDAProviderOptions, OrtStatus*, OrtCUDAProviderOptionsV2*, const char* const*,     \
    const char* const*, size_t)                                                                    \
  X(208, ReleaseCUDAProviderOptions, void, OrtCUDAProviderOptionsV2*)                              \
  X(252, GetResizedStringTensorElementBuffer, OrtStatus*, OrtValue*, size_t, size_t, char**)       \
  X(263, UpdateCUDAProviderOptionsWithValue, OrtStatus*, OrtCUDAProviderOptionsV2*, const char*,   \
    void*)                                                                                         \
  X(279, AddExternalInitializersFromFilesInMemory, OrtStatus*, OrtSessionOptions*,                 \
    const char* const*, char* const*, const size_t*, size_t)

namespace shunter::onnx {

// That of release 1.18, which added the last function above.
inline constexpr uint32_t kApiVersion = 18;

inline constexpr int kInvalidArgumentCode = 2;
inline constexpr int kLogOnlyFatal = 4;
inline constexpr int kDeviceAllocator = 0;
inline constexpr int kDefaultMemory = 0;

// What the library's one export, OrtGetApiBase, points to.
struct ApiBase {
  // Null if the library is too old.
  void* const* (*get_table)(uint32_t version);
  const char* (*get_release)();
};

struct Api {
  static Api From(void* const* table) {
    Api api;
#define SHUNTER_FIND(place, name, ...) \
  api.name = reinterpret_cast<decltype(api.name)>(table[place]);
    SHUNTER_ONNX_FUNCTIONS(SHUNTER_FIND)
#undef SHUNTER_FIND
    return api;
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define SHUNTER_DECLARE(place, name, result, ...) result (*name)(__VA_ARGS__) = nullptr;
  SHUNTER_ONNX_FUNCTIONS(SHUNTER_DECLARE)
#undef SHUNTER_DECLARE
};

}  // namespace shunter::onnx
