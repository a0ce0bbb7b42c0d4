#include "server/module/module.h"

#include <set>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/container.h"
#include "server/module/data_section.h"
#include "server/module/invalid.h"
#include "server/module/verifier.h"

namespace shunter::module {
namespace {

std::string ToHex(const Digest& digest) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

template <typename Index>
std::optional<uint32_t> Find(const Index& index, std::string_view name) {
  const auto found = index.find(name);
  return found == index.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Module>> Module::Open(int fd, Checksum checksum) {
  ASSIGN_OR_RETURN(const Header header, ReadHeader(fd));
  if (checksum == Checksum::kVerify) {
    ASSIGN_OR_RETURN(const Digest actual, ComputeChecksum(fd, header.file_size));
    if (actual != header.checksum) {
      return Invalid("the module is corrupt: its checksum is ", ToHex(actual),
                     ", and its header says ", ToHex(header.checksum));
    }
  }
  // The constructor is private, which rules out make_shared.
  std::shared_ptr<Module> module(new Module);
  module->id_ = ToHex(header.checksum);
  ASSIGN_OR_RETURN(module->mapping_, Mapping::Shared(fd, header.file_size, Mapping::Access::kRead));
  const std::span<const std::byte> file = module->mapping_.bytes();
  module->data_section_ = file.subspan(header.data_offset());
  if (const google::protobuf::LogSilencer silencer; !module->manifest_.ParseFromArray(
          file.data() + sizeof header, static_cast<int>(header.manifest_size))) {
    return Invalid("the module is corrupt: its manifest is not a valid Manifest message");
  }
  RETURN_IF_ERROR(VerifyManifest(module->manifest_));
  RETURN_IF_ERROR(VerifyData(module->manifest_, module->data_section_));
  RETURN_IF_ERROR(module->IndexManifest());
  return module;
}

absl::Status Module::IndexManifest() {
  for (const v1::Weight& weight : manifest_.weights())
    weights_.emplace(weight.name(), weights_.size());
  for (const v1::Kernel& kernel : manifest_.kernels())
    kernels_.emplace(kernel.name(), kernels_.size());
  for (const v1::EntryPoint& declared : manifest_.functions()) {
    ASSIGN_OR_RETURN(EntryPoint function, EntryPoint::Create(manifest_.name(), declared));
    functions_.emplace(declared.name(), callable_.size());
    callable_.push_back(std::move(function));
  }
  std::set<std::string> targets;
  for (const v1::EntryPoint& declared : manifest_.entry_points()) {
    ASSIGN_OR_RETURN(EntryPoint entry_point, EntryPoint::Create(manifest_.name(), declared));
    callable_.push_back(std::move(entry_point));
    if (declared.has_onnx()) targets.insert("cpu");
    for (const v1::Program& program : declared.programs()) {
      targets.insert(program.targets().begin(), program.targets().end());
    }
  }
  targets_.assign(targets.begin(), targets.end());
  return absl::OkStatus();
}

bool Module::has_onnx() const { return std::ranges::any_of(entry_points(), &EntryPoint::onnx); }

bool Module::RunsOn(std::string_view target, bool runs_onnx) const {
  return std::ranges::count(targets_, target) > 0 ||
         (runs_onnx && std::ranges::all_of(entry_points(), &EntryPoint::onnx));
}

absl::StatusOr<const EntryPoint*> Module::FindEntryPoint(std::string_view name) const {
  if (name.empty() && entry_points().size() == 1) return &entry_points().front();
  const std::string_view wanted = name.empty() ? "forward" : name;
  for (const EntryPoint& entry_point : entry_points()) {
    if (entry_point.manifest().name() == wanted) return &entry_point;
  }
  return absl::NotFoundError(absl::StrCat(
      "module ", Quote(manifest_.name()),
      name.empty() ? " needs the name of an entry point" : " has no entry point " + Quote(name),
      "; it has ",
      absl::StrJoin(entry_points(), ", ", [](std::string* out, const EntryPoint& known) {
        *out += known.manifest().name();
      })));
}

std::span<const std::byte> Module::BytesOf(const v1::Data& data) const {
  return data_section_.subspan(data.offset(), data.size());
}

std::optional<uint32_t> Module::FindWeight(std::string_view name) const {
  return Find(weights_, name);
}

std::optional<uint32_t> Module::FindKernel(std::string_view name) const {
  return Find(kernels_, name);
}

}  // namespace shunter::module
