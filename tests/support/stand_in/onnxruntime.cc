// Passes for ONNX Runtime with the CUDA provider, on the card of driver.cc. It hands the work to
// the CPU library that STAND_IN_ONNXRUNTIME names, and aborts if it is told wrongly where a tensor
// is.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "backends/onnx/api.h"
#include "tests/support/stand_in/address.h"

struct OrtCUDAProviderOptionsV2 {
  void* stream = nullptr;
};

namespace shunter::stand_in {
namespace {

onnx::Api real;

void Require(bool condition) {
  if (!condition) std::abort();
}

OrtMemoryInfo* CardMemory() {
  static char anything = 0;
  return reinterpret_cast<OrtMemoryInfo*>(&anything);
}

const OrtMemoryInfo* HostMemory() {
  static const OrtMemoryInfo* const memory = [] {
    OrtMemoryInfo* made = nullptr;
    real.CreateCpuMemoryInfo(onnx::kDeviceAllocator, onnx::kDefaultMemory, &made);
    return made;
  }();
  return memory;
}

void PretendToHaveProvider(onnx::Api& api) {
  api.GetAvailableProviders = [](char*** names, int* count) -> OrtStatus* {
    static char* name = const_cast<char*>("CUDAExecutionProvider");
    *names = &name;
    *count = 1;
    return nullptr;
  };
  api.ReleaseAvailableProviders = [](char**, int) -> OrtStatus* { return nullptr; };
  api.CreateCUDAProviderOptions = [](OrtCUDAProviderOptionsV2** options) -> OrtStatus* {
    *options = new OrtCUDAProviderOptionsV2;
    return nullptr;
  };
  api.ReleaseCUDAProviderOptions = [](OrtCUDAProviderOptionsV2* options) { delete options; };
  api.UpdateCUDAProviderOptions = [](OrtCUDAProviderOptionsV2* options, const char* const*,
                                     const char* const*, size_t) -> OrtStatus* {
    *options = {};
    return nullptr;
  };
  api.UpdateCUDAProviderOptionsWithValue = [](OrtCUDAProviderOptionsV2* options, const char* key,
                                              void* value) -> OrtStatus* {
    if (std::string_view(key) == "user_compute_stream") options->stream = value;
    return nullptr;
  };
  api.SessionOptionsAppendExecutionProvider_CUDA_V2 =
      [](OrtSessionOptions*, const OrtCUDAProviderOptionsV2* options) -> OrtStatus* {
    Require(options->stream != nullptr);
    return nullptr;
  };
}

void PretendToHaveMemory(onnx::Api& api) {
  api.CreateMemoryInfo = [](const char* name, int, int, int, OrtMemoryInfo** made) -> OrtStatus* {
    Require(std::string_view(name) == "Cuda");
    *made = CardMemory();
    return nullptr;
  };
  api.ReleaseMemoryInfo = [](OrtMemoryInfo* memory) {
    if (memory != CardMemory()) real.ReleaseMemoryInfo(memory);
  };
  api.CreateTensorWithDataAsOrtValue = [](const OrtMemoryInfo* memory, void* data, size_t size,
                                          const int64_t* shape, size_t rank, int type,
                                          OrtValue** made) {
    const auto address = reinterpret_cast<uint64_t>(data);
    Require(size == 0 || (memory == CardMemory()) == ((address & kOnCard) != 0));
    return real.CreateTensorWithDataAsOrtValue(HostMemory(), BytesAt(address), size, shape, rank,
                                               type, made);
  };
}

auto MakeTable() {
  void* library = dlopen(std::getenv("STAND_IN_ONNXRUNTIME"), RTLD_NOW | RTLD_LOCAL);
  Require(library != nullptr);
  const auto get_base =
      reinterpret_cast<const onnx::ApiBase* (*)()>(dlsym(library, "OrtGetApiBase"));
  real = onnx::Api::From(get_base()->get_table(onnx::kApiVersion));
  onnx::Api api = real;
  PretendToHaveProvider(api);
  PretendToHaveMemory(api);
  std::array<void*, 512> table = {};
#define SHUNTER_PUT(place, name, ...) std::get<place>(table) = reinterpret_cast<void*>(api.name);
  SHUNTER_ONNX_FUNCTIONS(SHUNTER_PUT)
  return table;
}

}  // namespace

extern "C" const onnx::ApiBase* OrtGetApiBase() {
  static const auto table = MakeTable();
  static const onnx::ApiBase base = {[](uint32_t) { return table.data(); },
                                     [] {
                                       const char* release = std::getenv("STAND_IN_RELEASE");
                                       return release != nullptr ? release : "1.32.0";
                                     }};
  return &base;
}

}  // namespace shunter::stand_in
