#include "server/module/spirv_file.h"

#include <algorithm>
#include <memory>
#include <set>
#include <string_view>

#include "base/status.h"
#include "server/module/invalid.h"
#include "spirv-tools/libspirv.h"

namespace shunter::module {
namespace {

using Id = SpirvFile::Id;
using Words = SpirvFile::Words;
using Context = std::unique_ptr<spv_context_t, decltype(&spvContextDestroy)>;

constexpr size_t kHeaderWords = 5;
constexpr uint32_t kComputeModel = 5;
constexpr size_t kMaxSpirvExtensions = 64;
constexpr size_t kMaxExtensionBytes = 128;

absl::Status Validate(const Context& context, Words words, const std::string& architecture) {
  spv_diagnostic raw = nullptr;
  const spv_result_t result = spvValidateBinary(context.get(), words.data(), words.size(), &raw);
  const std::unique_ptr<spv_diagnostic_t, decltype(&spvDiagnosticDestroy)> diagnostic(
      raw, spvDiagnosticDestroy);
  if (result == SPV_SUCCESS) return absl::OkStatus();
  // The later lines show the instruction.
  const std::string_view message = diagnostic ? diagnostic->error : "no reason was given";
  return Invalid("the code is not valid SPIR-V for ", architecture, ": ",
                 Printable(message.substr(0, message.find('\n'))));
}

// The library shows a capability's name only in a disassembly.
std::string NameCapability(const Context& context, Words header, Words instruction) {
  std::vector<uint32_t> words(header.begin(), header.end());
  words.insert(words.end(), instruction.begin(), instruction.end());
  spv_text raw = nullptr;
  spvBinaryToText(context.get(), words.data(), words.size(), SPV_BINARY_TO_TEXT_OPTION_NO_HEADER,
                  &raw, nullptr);
  const std::unique_ptr<spv_text_t, decltype(&spvTextDestroy)> text(raw, spvTextDestroy);
  if (!text) return absl::StrCat(instruction[1]);
  std::string_view line(text->str, text->length);
  line = line.substr(0, line.find('\n'));
  return std::string(line.substr(line.rfind(' ') + 1));
}

// Takes the instructions of a valid file, in order.
class Indexer {
 public:
  Indexer(const Context& context, Words words, SpirvFile& file)
      : context_(context),
        header_(words.first(kHeaderWords)),
        rest_(words.subspan(kHeaderWords)),
        file_(file) {}

  void Add(const spv_parsed_instruction_t& parsed) {
    // The parser's own copy of the words does not last.
    const Words words = rest_.first(parsed.num_words);
    rest_ = rest_.subspan(parsed.num_words);
    if (SpirvFile::OpOf(words) == SpirvOp::kFunction) {
      function_ = &file_.functions[parsed.result_id];
    } else if (SpirvFile::OpOf(words) == SpirvOp::kFunctionEnd) {
      function_ = nullptr;
    } else if (function_ != nullptr) {
      AddToFunction(parsed, words);
    } else if (parsed.result_id != 0) {
      file_.globals[parsed.result_id] = words;
      if (SpirvFile::OpOf(words) == SpirvOp::kVariable) roots_[parsed.result_id] = parsed.result_id;
    } else {
      AddDeclaration(words);
    }
  }

 private:
  void AddDeclaration(Words words) {
    const auto text = [&](size_t at) { return reinterpret_cast<const char*>(&words[at]); };
    switch (SpirvFile::OpOf(words)) {
      case SpirvOp::kCapability:
        // Each kernel gets a copy of these, so a repeat is left out.
        if (!capabilities_.insert(words[1]).second) break;
        file_.capabilities.push_back({words[1], NameCapability(context_, header_, words)});
        break;
      case SpirvOp::kExtension:
        if (extensions_.insert(text(1)).second) file_.extensions.emplace_back(text(1));
        break;
      case SpirvOp::kEntryPoint:
        if (words[1] == kComputeModel) file_.entry_points[text(3)] = words[2];
        break;
      case SpirvOp::kExecutionMode:
      case SpirvOp::kExecutionModeId:
        file_.execution_modes.emplace(words[1], words);
        break;
      case SpirvOp::kDecorate:
        file_.decorations[{words[1], SpirvDecoration{words[2]}}] = words.size() > 3 ? words[3] : 0;
        break;
      case SpirvOp::kMemberDecorate:
        if (SpirvDecoration{words[3]} == SpirvDecoration::kOffset) {
          file_.offsets[{words[1], words[2]}] = words[4];
        }
        break;
      default:
        break;
    }
  }

  void AddToFunction(const spv_parsed_instruction_t& parsed, Words words) {
    if (SpirvFile::OpOf(words) == SpirvOp::kFunctionCall) function_->uses.push_back(words[3]);
    for (const spv_parsed_operand_t& operand : std::span(parsed.operands, parsed.num_operands)) {
      if (operand.type != SPV_OPERAND_TYPE_ID) continue;
      if (const Id root = RootOf(words[operand.offset])) function_->uses.push_back(root);
    }
    const SpirvOp op = SpirvFile::OpOf(words);
    Id written = 0;
    if ((op >= SpirvOp::kAccessChain && op <= SpirvOp::kPtrAccessChain) ||
        op == SpirvOp::kCopyObject) {
      if (const Id root = RootOf(words[3])) roots_[parsed.result_id] = root;
    } else if (op == SpirvOp::kStore || op == SpirvOp::kCopyMemory || op == SpirvOp::kAtomicStore) {
      written = RootOf(words[1]);
    } else if (op >= SpirvOp::kAtomicExchange && op <= SpirvOp::kAtomicXor) {
      written = RootOf(words[3]);
    }
    if (written != 0) function_->writes.push_back(written);
  }

  // The global variable that a pointer lies in, or 0.
  Id RootOf(Id pointer) const {
    const auto found = roots_.find(pointer);
    return found == roots_.end() ? 0 : found->second;
  }

  const Context& context_;
  const Words header_;
  Words rest_;
  SpirvFile& file_;
  SpirvFile::Function* function_ = nullptr;
  std::map<Id, Id> roots_;
  std::set<uint32_t> capabilities_;
  std::set<std::string_view> extensions_;
};

}  // namespace

absl::StatusOr<SpirvFile> SpirvFile::Read(std::span<const std::byte> bytes,
                                          const std::string& architecture) {
  const Words words(reinterpret_cast<const uint32_t*>(bytes.data()),
                    bytes.size() / sizeof(uint32_t));
  const Context context(
      spvContextCreate(architecture == "vulkan1.3" ? SPV_ENV_VULKAN_1_3 : SPV_ENV_VULKAN_1_2),
      spvContextDestroy);
  RETURN_IF_ERROR(Validate(context, words, architecture));
  SpirvFile file;
  Indexer indexer(context, words, file);
  const auto add = [](void* self, const spv_parsed_instruction_t* instruction) {
    static_cast<Indexer*>(self)->Add(*instruction);
    return SPV_SUCCESS;
  };
  if (spvBinaryParse(context.get(), &indexer, words.data(), words.size(), nullptr, add, nullptr) !=
      SPV_SUCCESS) {
    return Invalid("the code cannot be parsed as SPIR-V");
  }
  if (file.extensions.size() > kMaxSpirvExtensions ||
      std::ranges::any_of(file.extensions,
                          [](const auto& name) { return name.size() > kMaxExtensionBytes; })) {
    return Invalid("the code names ", file.extensions.size(), " extensions; the limit is ",
                   kMaxSpirvExtensions, ", of ", kMaxExtensionBytes, " bytes each");
  }
  return file;
}

std::optional<uint32_t> SpirvFile::Find(Id id, SpirvDecoration decoration) const {
  const auto found = decorations.find({id, decoration});
  return found == decorations.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace shunter::module
