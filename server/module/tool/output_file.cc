#include "server/module/tool/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "base/status.h"
#include "server/module/invalid.h"

namespace shunter::module {

namespace fs = std::filesystem;

OutputFile::~OutputFile() {
  if (named_) unlink(partial_.c_str());
}

absl::Status OutputFile::Create() {
  std::error_code ignored;
  if (!path_.has_filename() ||
      (fs::exists(path_, ignored) && !fs::is_regular_file(path_, ignored))) {
    return Invalid("the output ", Quote(path_.native()), " is not a regular file");
  }
  const fs::path directory = path_.has_parent_path() ? path_.parent_path() : ".";
  partial_ = directory / absl::StrCat(".partial-", getpid(), "-", std::random_device()());
  fd_ = UniqueFd(open(directory.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
  if (fd_.valid() && fs::exists("/proc/self/fd", ignored)) return absl::OkStatus();
  fd_ = UniqueFd(open(partial_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666));
  named_ = fd_.valid();
  return named_ ? absl::OkStatus() : Failure(errno);
}

absl::Status OutputFile::Publish() {
  if (fsync(fd()) != 0) return Failure(errno);
  const std::string self = absl::StrCat("/proc/self/fd/", fd());
  if (!named_ &&
      linkat(AT_FDCWD, self.c_str(), AT_FDCWD, partial_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    return Failure(errno);
  }
  named_ = rename(partial_.c_str(), path_.c_str()) != 0;
  return named_ ? Failure(errno) : SyncDirectory(partial_.parent_path());
}

absl::Status OutputFile::Failure(int error) const {
  return SystemError("cannot write " + Quote(path_.native()), error);
}

}  // namespace shunter::module
