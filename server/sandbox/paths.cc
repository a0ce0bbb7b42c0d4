#include "server/sandbox/paths.h"

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/file.h"

namespace shunter::sandbox {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxListBytes = 1 << 20;

std::vector<fs::path> ListFolder(const fs::path& folder) {
  std::error_code ignored;
  std::vector<fs::path> entries;
  for (fs::directory_iterator next(folder, ignored), end; next != end; next.increment(ignored)) {
    entries.push_back(next->path());
  }
  return entries;
}

// An empty item, which a loader takes for the working directory, is left out.
std::vector<fs::path> NamedBy(const char* variable) {
  const char* value = std::getenv(variable);
  std::vector<fs::path> paths;
  for (const auto item : absl::StrSplit(value != nullptr ? value : "", ':', absl::SkipEmpty())) {
    paths.emplace_back(std::string(item));
  }
  return paths;
}

// A library may open others that lie beside it.
fs::path FolderOf(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? path : fs::absolute(path, ignored).parent_path();
}

void AddLoaderFolders(std::vector<fs::path>& paths) {
  std::vector<fs::path> lists = ListFolder("/etc/ld.so.conf.d");
  lists.emplace_back("/etc/ld.so.conf");
  for (const fs::path& list : lists) {
    const std::string text = ReadFile(list, kMaxListBytes).value_or("");
    for (const auto line : absl::StrSplit(text, '\n')) {
      const std::string folder(absl::StripAsciiWhitespace(line));
      if (folder.starts_with('/')) paths.emplace_back(folder);
    }
  }
}

void AddVulkanDriver(const fs::path& manifest, std::vector<fs::path>& paths) {
  const auto json =
      nlohmann::json::parse(ReadFile(manifest, kMaxListBytes).value_or(""), nullptr, false);
  const nlohmann::json::json_pointer place("/ICD/library_path");
  if (!json.is_object() || !json.contains(place) || !json[place].is_string()) return;
  const fs::path library = json[place].get<std::string>();
  if (library.has_parent_path()) paths.push_back(FolderOf(manifest.parent_path() / library));
}

}  // namespace

Paths ListSystemPaths(bool gpu) {
  // Not all of /etc, where the daemon's keys and tokens may be.
  Paths paths = {.readable = {"/usr", "/lib", "/lib64", "/sys", "/proc", "/etc/ld.so.cache",
                              "/etc/localtime", "/dev/random", "/dev/urandom"},
                 // CUDA's driver does not start unless it can name its threads through /proc.
                 .writable = {"/dev/null", "/dev/zero", "/proc/self/task"}};
  std::vector<fs::path>& readable = paths.readable;
  AddLoaderFolders(readable);
  for (const char* variable :
       {"LD_LIBRARY_PATH", "SHUNTER_CUDA_LIBRARY_PATH", "VK_LAYER_PATH", "VK_ADD_LAYER_PATH"}) {
    std::ranges::copy(NamedBy(variable), std::back_inserter(readable));
  }
  for (const fs::path& runtime : NamedBy("SHUNTER_ONNXRUNTIME")) {
    readable.push_back(FolderOf(runtime));
  }
  if (!gpu) return paths;

  readable.insert(readable.end(), {"/etc/vulkan", "/etc/glvnd", "/etc/nvidia", "/etc/drirc",
                                   "/run/nvidia/driver/usr", "/run/opengl-driver"});
  std::vector<fs::path> drivers = {"/etc/vulkan/icd.d", "/usr/share/vulkan/icd.d"};
  for (const char* variable : {"VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES"}) {
    std::ranges::copy(NamedBy(variable), std::back_inserter(drivers));
  }
  for (const fs::path& driver : drivers) {
    readable.push_back(driver);
    AddVulkanDriver(driver, readable);
    for (const fs::path& manifest : ListFolder(driver)) AddVulkanDriver(manifest, readable);
  }
  for (const fs::path& device : ListFolder("/dev")) {
    const std::string name = device.filename();
    if (name.starts_with("nvidia") || name == "dri" || name == "kfd" || name == "dxg") {
      paths.writable.push_back(device);
    }
  }
  return paths;
}

}  // namespace shunter::sandbox
