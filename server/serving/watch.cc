#include "server/serving/watch.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/serving/limits.h"

namespace shunter::serving {
namespace {

namespace fs = std::filesystem;

// A folder's stamp is its listing, since its time can miss a change that comes within one tick.
std::string StampOf(const fs::path& path) {
  struct stat about = {};
  if (stat(path.c_str(), &about) != 0) return "";
  if (S_ISDIR(about.st_mode)) {
    const absl::StatusOr<std::vector<std::string>> names = ListFolder(path);
    return "/" + (names.ok() ? absl::StrJoin(*names, "/") : "/");
  }
  return absl::StrCat(about.st_ino, " ", about.st_size, " ", about.st_mtim.tv_sec, ".",
                      about.st_mtim.tv_nsec, " ", about.st_ctim.tv_sec, ".", about.st_ctim.tv_nsec);
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListFolder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator next(folder, error), end; next != end; next.increment(error)) {
    if (names.size() == kMaxFolderEntries) {
      return module::Invalid(Quote(folder.native()), " has over ", kMaxFolderEntries,
                             " entries, which is the limit");
    }
    std::string name = next->path().filename();
    if (!name.starts_with('.')) names.push_back(std::move(name));
  }
  if (error) return SystemError("cannot list " + Quote(folder.native()), error.value());
  std::ranges::sort(names);
  return names;
}

Watch::Kind Watch::Look(const fs::path& path) {
  const auto [place, added] = stamps_.try_emplace(path);
  if (added) place->second = StampOf(path);
  if (place->second.empty()) return Kind::kAbsent;
  return place->second.starts_with('/') ? Kind::kFolder : Kind::kFile;
}

absl::StatusOr<std::vector<std::string>> Watch::List(const fs::path& folder) {
  Look(folder);
  return ListFolder(folder);
}

absl::StatusOr<UniqueFd> Watch::Open(const fs::path& file) {
  Look(file);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  ASSIGN_OR_RETURN(UniqueFd fd, OpenFile(file, O_RDONLY | O_NONBLOCK));
  RETURN_IF_ERROR(WithContext(FileSize(fd.get()).status(), Quote(file.native())));
  return fd;
}

absl::StatusOr<std::string> Watch::Read(const fs::path& file, uint64_t max_size) {
  ASSIGN_OR_RETURN(const UniqueFd fd, Open(file));
  ASSIGN_OR_RETURN(const uint64_t size, FileSize(fd.get()));

  if (size > max_size) {
    return module::Invalid(Quote(file.native()), " is larger than the limit of ",
                           FormatBytes(max_size));
  }
  std::string contents(size, '\0');
  RETURN_IF_ERROR(WithContext(ReadAt(fd.get(), 0, std::as_writable_bytes(std::span(contents))),
                              Quote(file.native())));
  return contents;
}

void Watch::Include(const Watch& other) {
  stamps_.insert(other.stamps_.begin(), other.stamps_.end());
}

Watch::Stamps Watch::Sample() const {
  Stamps now;
  for (const auto& [path, old] : stamps_) now[path] = StampOf(path);
  return now;
}

}  // namespace shunter::serving
