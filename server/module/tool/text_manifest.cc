#include "server/module/tool/text_manifest.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "base/file.h"
#include "base/status.h"
#include "server/module/container.h"
#include "server/module/invalid.h"
#include "server/module/text_format.h"

namespace shunter::module {
namespace {

constexpr uint64_t kMaxTextSize = uint64_t{256} << 20;

// Bare where it can be, since editors recognise "file:line".
std::string Show(const std::filesystem::path& path) {
  const std::string& text = path.native();
  return std::ranges::any_of(text, absl::ascii_iscntrl) ? Quote(text) : text;
}

}  // namespace

absl::StatusOr<TextManifest> TextManifest::Read(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string contents, ReadFile(path, kMaxTextSize));
  if (const Header header; contents.starts_with({header.magic.data(), header.magic.size()})) {
    return Invalid(Show(path), ": this is a packed module, not a text manifest");
  }
  const absl::StatusOr<std::string> text = ToPlainText(std::move(contents));
  if (!text.ok()) return WithContext(text.status(), Show(path));
  if (std::ranges::all_of(*text, absl::ascii_isspace))
    return Invalid(Show(path), ": the manifest is empty");
  TextManifest manifest;
  manifest.path_ = path;
  RETURN_IF_ERROR(ParseText(*text, Show(path), manifest.message_, manifest.locations_.get()));
  return manifest;
}

absl::Status TextManifest::At(std::span<const Step> way, const absl::Status& status) const {
  if (status.ok()) return status;
  const google::protobuf::Descriptor* type = v1::Manifest::descriptor();
  const Locations* locations = locations_.get();
  const google::protobuf::Message* message = &message_;
  std::string line;
  for (const Step& step : way) {
    const google::protobuf::FieldDescriptor* field = type->FindFieldByNumber(step.field_number);
    const google::protobuf::Reflection& reflection = *message->GetReflection();
    const int count = field->is_repeated() ? reflection.FieldSize(*message, field) : 0;
    // Elements written as one list, "field: [{...}, {...}]", have a single location between them.
    if (locations->GetLocation(field, count - 1).line >= 0) {
      line = absl::StrCat(":", locations->GetLocation(field, step.index).line + 1);
    }
    locations = locations->GetTreeForNested(field, step.index);
    if (locations == nullptr) break;
    message = field->is_repeated() ? &reflection.GetRepeatedMessage(*message, field, step.index)
                                   : &reflection.GetMessage(*message, field);
    type = field->message_type();
  }
  return WithContext(status, Show(path_) + line);
}

}  // namespace shunter::module
