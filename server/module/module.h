#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/file.h"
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
  const std::string& id() const { return id_; }
  uint64_t size() const { return mapping_.bytes().size(); }
  const v1::Manifest& manifest() const { return manifest_; }

  // The targets that at least one entry point has a program for, sorted.
  const std::vector<std::string>& targets() const { return targets_; }
  // Whether an entry point is an ONNX model. That counts as one for "cpu" in targets().
  bool has_onnx() const;
  // Whether it has a program for a device of this target, or only ONNX models that the device runs.
  bool RunsOn(std::string_view target, bool runs_onnx) const;

  // An empty name finds the only entry point, or the one named "forward". NOT_FOUND lists them.
  absl::StatusOr<const EntryPoint*> FindEntryPoint(std::string_view name) const;

  // In the manifest's order.
  std::span<const EntryPoint> entry_points() const {
    return functions_and_entry_points().subspan(manifest_.functions_size());
  }
  std::span<const EntryPoint> functions_and_entry_points() const { return callable_; }
  // One that a Call of this module names.
  const EntryPoint& FunctionNamed(std::string_view name) const {
    return callable_[functions_.at(name)];
  }

  // The mapped bytes of one of this manifest's Data messages.
  std::span<const std::byte> BytesOf(const v1::Data& data) const;

  // Places in the manifest.
  std::optional<uint32_t> FindWeight(std::string_view name) const;
  std::optional<uint32_t> FindKernel(std::string_view name) const;

  // Its parts point into each other, so it never moves.
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

 private:
  using Index = absl::flat_hash_map<std::string_view, uint32_t>;

  Module() = default;

  absl::Status IndexManifest();

  Mapping mapping_;
  std::span<const std::byte> data_section_;
  std::string id_;
  v1::Manifest manifest_;
  std::vector<std::string> targets_;
  std::vector<EntryPoint> callable_;
  Index functions_;
  Index weights_;
  Index kernels_;
};

}  // namespace shunter::module
