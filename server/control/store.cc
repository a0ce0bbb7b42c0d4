#include "server/control/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"
#include "server/module/limits.h"

namespace shunter::control {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "shunter-state 1";

bool IsModuleId(std::string_view text) {
  return text.size() == 64 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool IsPartial(const fs::path& path) { return path.filename().native().starts_with(".partial-"); }

absl::StatusOr<std::string> ReadLine(const fs::path& path) {
  ASSIGN_OR_RETURN(const std::string contents, ReadFile(path, 4096));
  return std::string(absl::StripAsciiWhitespace(contents));
}

absl::StatusOr<std::vector<fs::path>> List(const fs::path& directory) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator next(directory, error), end; next != end; next.increment(error)) {
    paths.push_back(next->path());
  }
  if (error) return SystemError("cannot list " + Quote(directory.native()), error.value());
  return paths;
}

absl::Status MakeDirectory(const fs::path& path) {
  std::error_code error;
  if (fs::create_directories(path, error)) fs::permissions(path, fs::perms::owner_all, error);
  if (error) return SystemError("cannot create " + Quote(path.native()), error.value());
  return absl::OkStatus();
}

// Recovery deletes files, so a directory that was not made for the purpose is refused.
absl::Status CheckUnused(const fs::path& directory) {
  for (const char* part : {"modules", "names", "owners", "uploads"}) {
    if (std::error_code ignored; fs::exists(directory / part, ignored)) {
      return absl::FailedPreconditionError(
          absl::StrCat(Quote(directory.native()), " holds \"", part,
                       "\" but is not a Shunter state directory; give --state-dir a new one"));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFormat(const fs::path& directory) {
  const absl::StatusOr<std::string> format = ReadLine(directory / "format");
  if (absl::IsNotFound(format.status())) {
    RETURN_IF_ERROR(CheckUnused(directory));
    return WriteFileAtomically(directory / "format", std::string(kFormat) + "\n");
  }
  if (!format.ok() || *format == kFormat) return format.status();
  return absl::FailedPreconditionError(
      absl::StrCat("the state directory ", Quote(directory.native()), " has format ",
                   Quote(*format), "; this release reads ", Quote(kFormat)));
}

}  // namespace

absl::Status CheckModuleName(std::string_view name) {
  const auto allowed = [](char character) {
    return absl::ascii_isalnum(character) || character == '_' || character == '.' ||
           character == '-';
  };
  if (name.empty() || name.size() > kMaxModuleNameLength || !std::ranges::all_of(name, allowed) ||
      name.front() == '.' || name.front() == '-') {
    return absl::InvalidArgumentError(absl::StrCat(
        Quote(name), " cannot be a module's name: use 1 to ", kMaxModuleNameLength,
        " ASCII letters, digits, '_', '.' and '-', and start with neither '.' nor '-'"));
  }
  if (IsModuleId(name)) {
    return absl::InvalidArgumentError(Quote(name) +
                                      " cannot be a module's name: it reads as an id");
  }
  return absl::OkStatus();
}

void Upload::Discard() {
  if (!path_.empty()) unlink(std::exchange(path_, {}).c_str());
}

absl::Status Upload::Append(std::string_view bytes) {
  size_ += bytes.size();
  if (size_ > module::kMaxBytes) {
    return absl::InvalidArgumentError("the module is larger than the limit of " +
                                      FormatBytes(module::kMaxBytes));
  }
  return WithContext(WriteAll(file_.get(), std::as_bytes(std::span(bytes))), "storing the module");
}

absl::StatusOr<Store> Store::Open(const fs::path& directory) {
  RETURN_IF_ERROR(MakeDirectory(directory));
  ASSIGN_OR_RETURN(UniqueFd lock, OpenFile(directory / "lock", O_RDWR | O_CREAT));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return SystemError("cannot lock the state directory", errno);
    return absl::FailedPreconditionError("another daemon is using the state directory " +
                                         Quote(directory.native()));
  }
  RETURN_IF_ERROR(CheckFormat(directory));
  for (const char* part : {"modules", "names", "owners", "uploads", "cache"}) {
    RETURN_IF_ERROR(MakeDirectory(directory / part));
  }
  RETURN_IF_ERROR(SyncDirectory(directory));
  return Store(directory, std::move(lock));
}

absl::StatusOr<std::unique_ptr<Upload>> Store::BeginUpload() const {
  std::string path = directory_ / "uploads" / "XXXXXX";
  UniqueFd file(mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid()) return SystemError("cannot create a file in the state directory", errno);
  return std::make_unique<Upload>(path, std::move(file));
}

fs::path Store::PathOf(const std::string& id) const {
  return directory_ / "modules" / (id + ".shunt");
}

absl::Status Store::Keep(Upload& upload, const std::string& id) {
  if (fsync(upload.file_.get()) != 0 || rename(upload.path().c_str(), PathOf(id).c_str()) != 0) {
    return SystemError("cannot store the module", errno);
  }
  upload.path_.clear();
  return SyncDirectory(directory_ / "modules");
}

absl::StatusOr<UniqueFd> Store::OpenModule(const std::string& id) const {
  return OpenFile(PathOf(id), O_RDONLY);
}

void Store::RemoveModule(const std::string& id) { unlink(PathOf(id).c_str()); }

absl::Status Store::SetName(const std::string& name, const std::string& id,
                            const std::string& owner) {
  const std::string before = OwnerOf(name);
  if (owner != before) RETURN_IF_ERROR(SetOwner(name, owner));
  const absl::Status named = WriteFileAtomically(directory_ / "names" / name, id + "\n");
  if (!named.ok() && owner != before) SetOwner(name, before).IgnoreError();
  return named;
}

absl::Status Store::SetOwner(const std::string& name, const std::string& owner) {
  const fs::path path = directory_ / "owners" / name;
  if (!owner.empty()) return WriteFileAtomically(path, owner + "\n");
  unlink(path.c_str());
  return absl::OkStatus();
}

std::string Store::OwnerOf(const std::string& name) const {
  return ReadLine(directory_ / "owners" / name).value_or("");
}

absl::Status Store::RemoveName(const std::string& name) {
  if (unlink((directory_ / "names" / name).c_str()) != 0 && errno != ENOENT) {
    return SystemError("cannot remove the name", errno);
  }
  RETURN_IF_ERROR(SyncDirectory(directory_ / "names"));
  return SetOwner(name, "");
}

absl::StatusOr<std::map<std::string, absl::StatusOr<std::string>>> Store::Recover() {
  ASSIGN_OR_RETURN(std::vector<fs::path> leftovers, List(directory_ / "uploads"));
  ASSIGN_OR_RETURN(const std::vector<fs::path> name_files, List(directory_ / "names"));
  std::map<std::string, absl::StatusOr<std::string>> names;
  std::set<fs::path> named;
  bool all_read = true;
  for (const fs::path& path : name_files) {
    if (IsPartial(path)) leftovers.push_back(path);
    if (!CheckModuleName(path.filename().native()).ok()) continue;
    absl::StatusOr<std::string> id = ReadLine(path);
    if (id.ok() && !IsModuleId(*id)) id = absl::DataLossError(Quote(*id) + " is not a module id");
    if (id.ok()) named.insert(PathOf(*id));
    all_read = all_read && id.ok();
    names.emplace(path.filename(), std::move(id));
  }
  ASSIGN_OR_RETURN(const std::vector<fs::path> owners, List(directory_ / "owners"));
  std::ranges::copy_if(owners, std::back_inserter(leftovers),
                       [&](const fs::path& path) { return !names.contains(path.filename()); });
  // A name that cannot be read might refer to any of them.
  if (all_read) {
    ASSIGN_OR_RETURN(const std::vector<fs::path> modules, List(directory_ / "modules"));
    std::ranges::copy_if(modules, std::back_inserter(leftovers), [&](const fs::path& path) {
      return IsModuleId(path.stem().native()) && !named.contains(path);
    });
  }
  for (const fs::path& path : leftovers) unlink(path.c_str());
  return names;
}

}  // namespace shunter::control
