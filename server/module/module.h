#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/module/entry_point.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// A module file, mapped and verified. Immutable, so any thread may use it.
class Module {
 public:
  enum class Checksum {
    kVerify,
    // For a file that the store has verified. Its weights are then not read.
    kTrust,
  };

  // The fd need not stay open. INVALID_ARGUMENT names what is wrong with a bad file.
  static absl::StatusOr<std::shared_ptr<const Module>> Open(int fd, Checksum checksum);

  // The checksum, as 64 lower-case hexadecimal digits.
  const std::string& id() const;
  uint64_t size() const;
  const v1::Manifest& manifest() const;

  // The targets that at least one entry point has a program for, sorted.
  const std::vector<std::string>& targets() const;

  // An empty name finds the only entry point, or the one named "forward". NOT_FOUND lists them.
  absl::StatusOr<const EntryPoint*> FindEntryPoint(std::string_view name) const;
};

}  // namespace shunter::module
