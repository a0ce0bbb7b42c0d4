#include "server/sandbox/files.h"

#include <fcntl.h>
#include <linux/landlock.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/file.h"
#include "base/status.h"

namespace shunter::sandbox {
namespace {

// The rights of Landlock's first version, and two that Debian 12's headers may lack.
constexpr uint64_t kFirstRights = (uint64_t{LANDLOCK_ACCESS_FS_MAKE_SYM} << 1) - 1;
constexpr uint64_t kRefer = uint64_t{1} << 13;
constexpr uint64_t kTruncate = uint64_t{1} << 14;

constexpr uint64_t kReading = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR;
constexpr uint64_t kWriting = kReading | LANDLOCK_ACCESS_FS_WRITE_FILE | kTruncate;
constexpr uint64_t kOwning = kWriting | kRefer | LANDLOCK_ACCESS_FS_MAKE_REG |
                             LANDLOCK_ACCESS_FS_MAKE_DIR | LANDLOCK_ACCESS_FS_REMOVE_FILE |
                             LANDLOCK_ACCESS_FS_REMOVE_DIR;

absl::Status Allow(int ruleset, const std::filesystem::path& path, uint64_t rights) {
  const UniqueFd fd(open(path.c_str(), O_PATH | O_CLOEXEC));
  struct stat status = {};
  if (!fd.valid() || fstat(fd.get(), &status) != 0) return absl::OkStatus();
  if (!S_ISDIR(status.st_mode)) rights &= kWriting & ~LANDLOCK_ACCESS_FS_READ_DIR;
  const landlock_path_beneath_attr rule = {.allowed_access = rights, .parent_fd = fd.get()};
  if (syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) == 0) {
    return absl::OkStatus();
  }
  return SystemError("cannot let the sandbox use " + Quote(path.native()), errno);
}

}  // namespace

absl::Status ConfineFiles(const Paths& paths) {
  const long version =
      syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION);
  if (version < 1) {
    return absl::UnimplementedError(SystemError("Landlock is not available", errno).message());
  }
  const uint64_t known =
      kFirstRights | (version >= 2 ? kRefer : 0) | (version >= 3 ? kTruncate : 0);
  const landlock_ruleset_attr handled = {.handled_access_fs = known};
  const UniqueFd ruleset(
      static_cast<int>(syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0)));
  if (!ruleset.valid()) return SystemError("cannot make a Landlock ruleset", errno);
  for (const auto& [list, rights] :
       {std::pair(&paths.readable, kReading), {&paths.writable, kWriting}, {&paths.own, kOwning}}) {
    for (const auto& path : *list) RETURN_IF_ERROR(Allow(ruleset.get(), path, rights & known));
  }
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      syscall(SYS_landlock_restrict_self, ruleset.get(), 0) != 0) {
    return SystemError("cannot enter the Landlock ruleset", errno);
  }
  return absl::OkStatus();
}

}  // namespace shunter::sandbox
