#include "backends/cpu/kernel_loader.h"

#include <dlfcn.h>
#include <sys/stat.h>

#include <cerrno>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/file.h"
#include "base/status.h"

namespace shunter::cpu {
namespace {

// dlopen returns a library that is already loaded under the name given, and fd numbers are reused.
// So the path also spells out the file's inode number, in binary, with steps that lead nowhere.
absl::StatusOr<std::string> UniquePathOf(int fd) {
  struct stat about = {};
  if (fstat(fd, &about) != 0) return SystemError("cannot examine a kernel's file", errno);
  std::string path = "/proc/self/fd/";
  for (ino_t rest = about.st_ino; rest != 0; rest /= 2) path += rest % 2 == 1 ? "./" : "/";
  return absl::StrCat(path, fd);
}

absl::StatusOr<std::shared_ptr<void>> OpenLibrary(std::span<const std::byte> bytes) {
  ASSIGN_OR_RETURN(const UniqueFd fd, CreateSharedMemory("shunter-kernel", bytes.size()));
  RETURN_IF_ERROR(WriteAll(fd.get(), bytes));
  ASSIGN_OR_RETURN(const std::string path, UniquePathOf(fd.get()));
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return absl::FailedPreconditionError(
        "cannot load its code: " + Quote(absl::StrReplaceAll(dlerror(), {{path + ": ", ""}})));
  }
  return std::shared_ptr<void>(handle, &dlclose);
}

}  // namespace

absl::StatusOr<std::unique_ptr<hal::Kernel>> KernelLoader::Load(const hal::KernelSource& source) {
  const std::string context = "kernel " + Quote(source.name);
  const hal::KernelCode* best = nullptr;
  std::vector<std::string> offered;
  for (const hal::KernelCode& code : source.code) {
    offered.push_back(code.architecture);
    const std::optional<Level> level = LevelNamed(code.architecture);
    if (code.format != hal::KernelCode::Format::kElf || !level || *level > level_) continue;
    if (best == nullptr || level > LevelNamed(best->architecture)) best = &code;
  }
  if (best == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat(context, " has code for ",
                                                      absl::StrJoin(offered, ", "),
                                                      ", and this processor is ", NameOf(level_)));
  }
  absl::StatusOr<std::shared_ptr<void>> library = Share(best->bytes);
  if (!library.ok()) return WithContext(library.status(), context);
  auto kernel = std::make_unique<LoadedKernel>();
  kernel->name = source.name;
  kernel->library = *std::move(library);
  kernel->function =
      reinterpret_cast<shunter_kernel>(dlsym(kernel->library.get(), best->symbol.c_str()));
  if (kernel->function == nullptr) {
    return absl::InvalidArgumentError(context + ": its code has no function " +
                                      Quote(best->symbol));
  }
  return kernel;
}

absl::StatusOr<std::shared_ptr<void>> KernelLoader::Share(std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  // The bytes outlive their kernels, so a live entry cannot be that of an earlier file.
  const std::pair key(bytes.data(), bytes.size());
  if (std::shared_ptr<void> library = libraries_[key].lock()) return library;
  std::erase_if(libraries_, [](const auto& entry) { return entry.second.expired(); });
  ASSIGN_OR_RETURN(std::shared_ptr<void> library, OpenLibrary(bytes));
  libraries_[key] = library;
  return library;
}

}  // namespace shunter::cpu
