// The state directory, format 1:
//
//   format             "shunter-state 1" and a newline
//   lock               locked by the daemon that is using the directory
//   modules/ID.shunt   a verified module file, named by its checksum
//   names/NAME         the ID published as NAME, and a newline
//   owners/NAME        the tenant that gave that name, unless it was the default one
//   uploads/           files still arriving; emptied at start
//   cache/             what backends can work out again
//
// A file is synced before it is renamed into place, and a module before the name that refers to it,
// so a crash at any moment leaves each name with its old module or its new one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace shunter::control {

// INVALID_ARGUMENT unless a module can be published under `name`. Such a name is safe as a file
// name and is never taken for an id.
absl::Status CheckModuleName(std::string_view name);

// A file on its way into the store. It is deleted unless the store keeps it.
class Upload {
 public:
  Upload(std::filesystem::path path, UniqueFd file)
      : path_(std::move(path)), file_(std::move(file)) {}
  ~Upload() { Discard(); }

  absl::Status Append(std::string_view bytes);
  // Deletes the file now, unless the store has kept it.
  void Discard();
  const std::filesystem::path& path() const { return path_; }
  // Open for reading and writing.
  int fd() const { return file_.get(); }

 private:
  friend class Store;

  // Empty once the file has gone from there.
  std::filesystem::path path_;
  const UniqueFd file_;
  uint64_t size_ = 0;
};

// BeginUpload is thread-safe. Other calls are slow, and are for one thread at a time.
class Store {
 public:
  // Creates the directory if need be. Fails if another daemon has it, if it is of a later format,
  // or if it holds something else.
  static absl::StatusOr<Store> Open(const std::filesystem::path& directory);

  std::filesystem::path cache_directory() const { return directory_ / "cache"; }

  absl::StatusOr<std::unique_ptr<Upload>> BeginUpload() const;

  // `id` is the upload's verified checksum.
  absl::Status Keep(Upload& upload, const std::string& id);
  absl::StatusOr<UniqueFd> OpenModule(const std::string& id) const;
  void RemoveModule(const std::string& id);

  // `owner` is empty for the default tenant.
  absl::Status SetName(const std::string& name, const std::string& id,
                       const std::string& owner = {});
  std::string OwnerOf(const std::string& name) const;
  absl::Status RemoveName(const std::string& name);

  // Each name's id, or why it cannot be read. Deletes what a crash left behind: files half written,
  // and modules that no name refers to.
  absl::StatusOr<std::map<std::string, absl::StatusOr<std::string>>> Recover();

 private:
  Store(std::filesystem::path directory, UniqueFd lock)
      : directory_(std::move(directory)), lock_(std::move(lock)) {}
  std::filesystem::path PathOf(const std::string& id) const;
  absl::Status SetOwner(const std::string& name, const std::string& owner);

  std::filesystem::path directory_;
  UniqueFd lock_;
};

}  // namespace shunter::control
