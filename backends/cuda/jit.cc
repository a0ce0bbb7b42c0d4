#include "backends/cuda/jit.h"

#include <nvrtc.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backends/cuda/log.h"
#include "base/status.h"
#include "kernels/cuda/sources.h"

#define SHUNTER_NVRTC_FUNCTIONS(X) \
  X(nvrtcCompileProgram)           \
  X(nvrtcCreateProgram)            \
  X(nvrtcDestroyProgram)           \
  X(nvrtcGetCUBIN)                 \
  X(nvrtcGetCUBINSize)             \
  X(nvrtcGetErrorString)           \
  X(nvrtcGetProgramLog)            \
  X(nvrtcGetProgramLogSize)        \
  X(nvrtcVersion)

namespace shunter::cuda {
namespace {

constexpr std::array kHeaderNames = {"element.cuh", "product.cuh"};

struct Nvrtc {
  SHUNTER_NVRTC_FUNCTIONS(SHUNTER_DECLARE_FUNCTION)
  int version = 0;
};

absl::StatusOr<Nvrtc> OpenNvrtc() {
  SharedLibrary library("libnvrtc.so.13");
  Nvrtc table;
  SHUNTER_NVRTC_FUNCTIONS(SHUNTER_FIND_FUNCTION)
  RETURN_IF_ERROR(library.status());
  int major = 0;
  int minor = 0;
  table.nvrtcVersion(&major, &minor);
  table.version = 1000 * major + 10 * minor;
  // NVRTC opens this by name, and would not look in SHUNTER_CUDA_LIBRARY_PATH.
  const SharedLibrary builtins(absl::StrCat("libnvrtc-builtins.so.", major, ".", minor));
  return table;
}

const absl::StatusOr<Nvrtc>& GetNvrtc() {
  static const absl::StatusOr<Nvrtc> nvrtc = OpenNvrtc();
  return nvrtc;
}

absl::StatusOr<std::string> Compile(const std::string& file,
                                    const std::vector<std::string>& options) {
  RETURN_IF_ERROR(GetNvrtc().status());
  const Nvrtc& nvrtc = *GetNvrtc();
  const std::array headers = {KernelText(kHeaderNames[0]), KernelText(kHeaderNames[1])};
  std::vector<const char*> words;
  words.reserve(options.size());
  for (const std::string& option : options) words.push_back(option.c_str());

  nvrtcProgram program = nullptr;
  const absl::Cleanup destroy = [&] { nvrtc.nvrtcDestroyProgram(&program); };
  size_t size = 0;
  nvrtcResult result =
      nvrtc.nvrtcCreateProgram(&program, KernelText(file), file.c_str(), headers.size(),
                               headers.data(), kHeaderNames.data());
  if (result == NVRTC_SUCCESS)
    result = nvrtc.nvrtcCompileProgram(program, words.size(), words.data());
  if (result == NVRTC_SUCCESS) result = nvrtc.nvrtcGetCUBINSize(program, &size);
  std::string output(size, '\0');
  if (result == NVRTC_SUCCESS) result = nvrtc.nvrtcGetCUBIN(program, output.data());
  if (result == NVRTC_SUCCESS) return output;

  output.assign(nvrtc.nvrtcGetProgramLogSize(program, &size) == NVRTC_SUCCESS ? size : 1, '\0');
  nvrtc.nvrtcGetProgramLog(program, output.data());
  return absl::InternalError(absl::StrCat("compiling ", file, ": ",
                                          nvrtc.nvrtcGetErrorString(result), ": ", Quote(output)));
}

}  // namespace

int NvrtcVersion() { return GetNvrtc().ok() ? GetNvrtc()->version : 0; }

absl::StatusOr<Module> Jit::Build(const std::string& file,
                                  const std::vector<std::string>& options) const {
  std::string recipe =
      absl::StrCat(NvrtcVersion(), " ", absl::StrJoin(options, " "), KernelText(file));
  for (const char* header : kHeaderNames) recipe += KernelText(header);
  if (const std::optional<std::string> kept = cache_.Find(recipe)) {
    if (absl::StatusOr<Module> module = LoadModule(kept->data()); module.ok()) return module;
  }
  ASSIGN_OR_RETURN(const std::string cubin, Compile(file, options));
  if (const absl::Status status = cache_.Keep(recipe, cubin); !status.ok()) {
    LogWarning(absl::StrCat("cannot keep a compiled kernel: ", status.message()));
  }
  return LoadModule(cubin.data());
}

absl::StatusOr<Function> Jit::Get(const std::string& name, DataType type, const Macros& macros) {
  std::vector<std::string> options = {
      absl::StrCat("-arch=sm_", card_.architecture, card_.architecture == 90 ? "a" : ""),
      absl::StrCat("-DELEMENT=", NameOf(type)),
  };
  for (const auto& [macro, value] : macros)
    options.push_back(absl::StrCat("-D", macro, "=", value));

  std::unique_lock table_lock(mutex_);
  Entry& entry = entries_[{name, options}];
  table_lock.unlock();

  const std::lock_guard lock(entry.mutex);
  if (entry.function == nullptr) {
    ASSIGN_OR_RETURN(entry.module, Build(name + ".cu", options));
    ASSIGN_OR_RETURN(entry.function, FindFunction(card_, entry.module.get(), name));
  }
  return Function{.handle = entry.function, .programmatic = card_.architecture >= 90};
}

}  // namespace shunter::cuda
