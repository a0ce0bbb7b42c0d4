#include "server/module/spirv_signature.h"

#include <algorithm>
#include <map>

#include "base/status.h"
#include "server/module/container.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"

namespace shunter::module {
namespace {

using Id = SpirvFile::Id;
using Words = SpirvFile::Words;

enum class StorageClass : uint32_t {
  kUniformConstant = 0,
  kUniform = 2,
  kWorkgroup = 4,
  kPushConstant = 9,
  kStorageBuffer = 12,
};

constexpr uint32_t kLocalSize = 17;
constexpr uint32_t kLocalSizeId = 38;
constexpr uint32_t kWorkgroupSizeBuiltIn = 25;
// A type can name another many times over, so a walk of one needs a bound.
constexpr int kMaxTypeParts = 4096;
// Above any device's shared memory, and small enough that no product of two overflows.
constexpr uint64_t kHuge = uint64_t{1} << 31;

struct Layout {
  uint64_t size = 0;
  uint64_t alignment = 1;
};

class Reader {
 public:
  explicit Reader(const SpirvFile& file) : file_(file) {}

  absl::StatusOr<SpirvSignature> Read(Id entry_point) {
    signature_.interface = {.capabilities = file_.capabilities, .extensions = file_.extensions};
    signature_.push_constants.emplace();
    for (const auto& [id, words] : file_.globals) {
      if (SpirvFile::OpOf(words) != SpirvOp::kVariable) continue;
      if (StorageClass{words[3]} == StorageClass::kPushConstant) signature_.push_constants.reset();
      if (const auto binding = file_.Find(id, SpirvDecoration::kBinding)) {
        signature_.declared_buffers =
            std::max(signature_.declared_buffers, std::min<uint32_t>(*binding, kMaxArguments) + 1);
      }
    }
    RETURN_IF_ERROR(ReadWorkgroup(entry_point));
    for (const auto& [variable, written] : VariablesOf(entry_point)) {
      parts_ = 0;
      RETURN_IF_ERROR(AddVariable(variable, written));
    }
    return std::move(signature_);
  }

 private:
  // The global variables that it reaches, and whether it writes each.
  std::map<Id, bool> VariablesOf(Id entry_point) const {
    std::map<Id, bool> variables;
    std::set<Id> seen = {entry_point};
    for (std::vector<Id> pending = {entry_point}; !pending.empty();) {
      const SpirvFile::Function& function = file_.functions.at(pending.back());
      pending.pop_back();
      for (const Id used : function.uses) {
        if (!file_.functions.contains(used)) {
          variables.emplace(used, false);
        } else if (seen.insert(used).second) {
          pending.push_back(used);
        }
      }
      for (const Id written : function.writes) variables[written] = true;
    }
    return variables;
  }

  // A specialization constant keeps its default.
  absl::StatusOr<uint32_t> ValueOf(Id constant) const {
    if (const auto found = file_.globals.find(constant); found != file_.globals.end()) {
      const Words words = found->second;
      const SpirvOp op = SpirvFile::OpOf(words);
      if (op == SpirvOp::kConstant || op == SpirvOp::kSpecConstant) {
        return words.size() > 4 && words[4] != 0 ? UINT32_MAX : words[3];
      }
    }
    return Invalid("a workgroup's or an array's size is computed; it must be a plain constant");
  }

  absl::Status ReadWorkgroup(Id entry_point) {
    Words axes;
    bool literal = false;
    for (auto [mode, end] = file_.execution_modes.equal_range(entry_point); mode != end; ++mode) {
      if (mode->second[2] != kLocalSize && mode->second[2] != kLocalSizeId) continue;
      axes = mode->second.subspan(3);
      literal = mode->second[2] == kLocalSize;
    }
    // The built-in constant stands above an execution mode.
    for (const auto& [id, words] : file_.globals) {
      if (file_.Find(id, SpirvDecoration::kBuiltIn) != kWorkgroupSizeBuiltIn) continue;
      axes = words.subspan(std::min<size_t>(3, words.size()));
      literal = false;
    }
    if (axes.size() != 3) return Invalid("the code gives no workgroup size");
    for (size_t axis = 0; axis < 3; ++axis) {
      uint32_t& extent = signature_.interface.workgroup[axis];
      ASSIGN_OR_RETURN(extent, literal ? axes[axis] : ValueOf(axes[axis]));
      if (extent == 0) return Invalid("the code's workgroup is empty");
    }
    return absl::OkStatus();
  }

  absl::Status AddVariable(Id variable, bool written) {
    const Words words = file_.globals.at(variable);
    const Id type = file_.globals.at(words[1])[3];
    switch (const StorageClass storage{words[3]}) {
      case StorageClass::kUniformConstant:
      case StorageClass::kUniform:
      case StorageClass::kStorageBuffer:
        return AddBuffer(variable, storage, type, written);
      case StorageClass::kWorkgroup: {
        ASSIGN_OR_RETURN(const Layout layout, LayoutOf(type));
        uint64_t& total = signature_.interface.shared_bytes;
        total = RoundUp(total, layout.alignment) + layout.size;
        return absl::OkStatus();
      }
      case StorageClass::kPushConstant: {
        std::vector<PushConstant>& constants = signature_.push_constants.emplace();
        RETURN_IF_ERROR(AddPushConstants(type, 0));
        std::ranges::sort(constants, {}, &PushConstant::offset);
        if (constants.empty()) return absl::OkStatus();
        signature_.interface.push_constant_bytes =
            std::min(constants.back().offset + constants.back().size, kHuge);
        return absl::OkStatus();
      }
      default:
        return absl::OkStatus();
    }
  }

  absl::Status AddBuffer(Id variable, StorageClass storage, Id type, bool written) {
    const auto binding = file_.Find(variable, SpirvDecoration::kBinding);
    const auto set = file_.Find(variable, SpirvDecoration::kDescriptorSet);
    if (!binding || !set) return Invalid("a resource has no set and binding of its own");
    if (*set != 0) return Invalid("binding ", *binding, " is in set ", *set, ", expected set 0");
    const bool stores = storage == StorageClass::kStorageBuffer ||
                        file_.Find(type, SpirvDecoration::kBufferBlock).has_value();
    if (!stores || SpirvFile::OpOf(file_.globals.at(type)) != SpirvOp::kTypeStruct) {
      return Invalid("binding ", *binding, " is not a single storage buffer");
    }
    if (*binding >= kMaxArguments) {
      return Invalid("the code uses binding ", *binding, "; the limit is ", kMaxArguments - 1);
    }
    signature_.interface.buffers = std::max(signature_.interface.buffers, *binding + 1);
    if (written) signature_.written_bindings.insert(*binding);
    return absl::OkStatus();
  }

  absl::StatusOr<Words> Visit(Id type) {
    if (++parts_ <= kMaxTypeParts) return file_.globals.at(type);
    return Invalid("a variable's type has more than ", kMaxTypeParts, " parts");
  }

  // By the rules of storage buffers, which bound what a driver may take for shared memory.
  absl::StatusOr<Layout> LayoutOf(Id type) {
    ASSIGN_OR_RETURN(const Words words, Visit(type));
    switch (const SpirvOp op = SpirvFile::OpOf(words)) {
      case SpirvOp::kTypeBool:
        return Layout{4, 4};
      case SpirvOp::kTypeInt:
      case SpirvOp::kTypeFloat:
        return Layout{words[2] / 8, words[2] / 8};
      case SpirvOp::kTypeVector: {
        ASSIGN_OR_RETURN(const Layout element, LayoutOf(words[2]));
        return Layout{element.size * words[3], element.size * RoundUp(words[3], 2)};
      }
      case SpirvOp::kTypeMatrix:
      case SpirvOp::kTypeArray: {
        ASSIGN_OR_RETURN(const Layout element, LayoutOf(words[2]));
        ASSIGN_OR_RETURN(const uint64_t count,
                         op == SpirvOp::kTypeArray ? ValueOf(words[3]) : words[3]);
        return Layout{std::min(RoundUp(element.size, element.alignment) * count, kHuge),
                      element.alignment};
      }
      case SpirvOp::kTypeStruct: {
        Layout whole;
        for (const Id member : words.subspan(2)) {
          ASSIGN_OR_RETURN(const Layout part, LayoutOf(member));
          whole.size = std::min(RoundUp(whole.size, part.alignment) + part.size, kHuge);
          whole.alignment = std::max(whole.alignment, part.alignment);
        }
        return whole;
      }
      default:
        return Invalid(
            "shared memory may hold only numbers, vectors, matrices, arrays and structs");
    }
  }

  absl::Status AddPushConstants(Id type, uint64_t offset) {
    ASSIGN_OR_RETURN(const Words words, Visit(type));
    switch (const SpirvOp op = SpirvFile::OpOf(words)) {
      case SpirvOp::kTypeInt:
      case SpirvOp::kTypeFloat:
        signature_.push_constants->push_back({offset, words[2] / 8, op == SpirvOp::kTypeFloat});
        return absl::OkStatus();
      case SpirvOp::kTypeVector:
      case SpirvOp::kTypeArray: {
        const bool array = op == SpirvOp::kTypeArray;
        ASSIGN_OR_RETURN(const uint32_t count, array ? ValueOf(words[3]) : words[3]);
        ASSIGN_OR_RETURN(const Layout element, LayoutOf(words[2]));
        const uint64_t stride =
            file_.Find(type, SpirvDecoration::kArrayStride).value_or(element.size);
        for (uint32_t i = 0; i < count; ++i) {
          RETURN_IF_ERROR(AddPushConstants(words[2], offset + i * stride));
        }
        return absl::OkStatus();
      }
      case SpirvOp::kTypeStruct:
        for (uint32_t member = 0; member + 2 < words.size(); ++member) {
          const auto place = file_.offsets.find({type, member});
          if (place == file_.offsets.end()) return Invalid("a push constant has no offset");
          RETURN_IF_ERROR(AddPushConstants(words[member + 2], offset + place->second));
        }
        return absl::OkStatus();
      default:
        return Invalid("push constants may be only numbers, vectors, arrays and structs");
    }
  }

  const SpirvFile& file_;
  SpirvSignature signature_;
  int parts_ = 0;
};

}  // namespace

absl::StatusOr<SpirvSignature> FindSignature(const SpirvFile& file, const std::string& symbol) {
  const auto found = file.entry_points.find(symbol);
  if (found != file.entry_points.end()) return Reader(file).Read(found->second);
  return Invalid("the code has no compute entry point ", Quote(symbol), "; it has ",
                 file.entry_points.empty() ? "none" : Quote(file.entry_points.begin()->first),
                 file.entry_points.size() > 1 ? " and more" : "");
}

}  // namespace shunter::module
