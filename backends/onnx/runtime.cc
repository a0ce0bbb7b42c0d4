#include "backends/onnx/runtime.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "base/status.h"

namespace shunter::onnx {
namespace {

namespace fs = std::filesystem;

// Earlier ones copy an output between devices without checking that it fits its place.
constexpr char kOldestForGpus[] = "1.32";

// A wheel has the library only under its release's full number.
fs::path FindLibrary() {
  const char* given = std::getenv("SHUNTER_ONNXRUNTIME");
  std::error_code error;
  if (given == nullptr || *given == '\0') {
    const fs::path packaged = ProgramDirectory() / "../lib/shunter/libonnxruntime.so.1";
    return fs::exists(packaged, error) ? packaged : packaged.filename();
  }
  for (fs::directory_iterator next(given, error), end; next != end; next.increment(error)) {
    if (next->path().filename().native().starts_with("libonnxruntime.so")) return next->path();
  }
  return given;
}

absl::StatusOr<const ApiBase*> OpenLibrary() {
  // Never closed, since it has exit handlers.
  void* library = dlopen(FindLibrary().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, "OrtGetApiBase");
  if (entry == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot open ONNX Runtime (", Printable(dlerror()),
        "); install the onnxruntime wheel, and set SHUNTER_ONNXRUNTIME to its capi folder"));
  }
  return reinterpret_cast<const ApiBase* (*)()>(entry)();
}

absl::StatusOr<Api> FindApi(const ApiBase& base) {
  void* const* table = base.get_table(kApiVersion);
  if (table == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat("ONNX Runtime is ", Quote(base.get_release()),
                                                      "; 1.", kApiVersion, " or later is needed"));
  }
  return Api::From(table);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Open(size_t threads) {
  ASSIGN_OR_RETURN(const ApiBase* base, OpenLibrary());
  ASSIGN_OR_RETURN(const Api api, FindApi(*base));
  auto runtime = std::make_unique<Runtime>(api);
  RETURN_IF_ERROR(runtime->Start(threads));
  return runtime;
}

bool Runtime::HasCudaProvider() {
  const absl::StatusOr<const ApiBase*> base = OpenLibrary();
  if (!base.ok() || strverscmp((*base)->get_release(), kOldestForGpus) < 0) return false;
  const absl::StatusOr<Api> api = FindApi(**base);
  if (!api.ok()) return false;
  const Runtime runtime(*api);
  char** names = nullptr;
  int count = 0;
  if (!runtime.Check(api->GetAvailableProviders(&names, &count)).ok()) return false;
  const bool found =
      std::count(names, names + count, std::string_view("CUDAExecutionProvider")) > 0;
  runtime.Check(api->ReleaseAvailableProviders(names, count)).IgnoreError();
  return found;
}

absl::Status Runtime::Start(size_t threads) {
  ASSIGN_OR_RETURN(const auto pools,
                   Make(api_.ReleaseThreadingOptions, api_.CreateThreadingOptions));
  RETURN_IF_ERROR(Check(api_.SetGlobalIntraOpNumThreads(pools.get(), static_cast<int>(threads))));
  RETURN_IF_ERROR(Check(api_.SetGlobalInterOpNumThreads(pools.get(), 1)));
  // It would log every bad request, which its caller hears of anyway.
  ASSIGN_OR_RETURN(environment_, Make(api_.ReleaseEnv, api_.CreateEnvWithGlobalThreadPools,
                                      kLogOnlyFatal, "shunter", pools.get()));
  RETURN_IF_ERROR(Check(api_.DisableTelemetryEvents(environment())));
  ASSIGN_OR_RETURN(host_memory_, Make(api_.ReleaseMemoryInfo, api_.CreateCpuMemoryInfo,
                                      kDeviceAllocator, kDefaultMemory));
  return absl::OkStatus();
}

absl::Status Runtime::Check(OrtStatus* status) const {
  if (status == nullptr) return absl::OkStatus();
  const Owned<OrtStatus> owner(status, api_.ReleaseStatus);
  const bool invalid = api_.GetErrorCode(status) == kInvalidArgumentCode;
  return {invalid ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kAborted,
          "ONNX Runtime: " + Printable(api_.GetErrorMessage(status))};
}

}  // namespace shunter::onnx
