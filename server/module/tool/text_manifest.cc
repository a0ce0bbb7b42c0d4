#include "server/module/tool/text_manifest.h"

#include <iconv.h>

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/file.h"
#include "base/status.h"
#include "google/protobuf/io/tokenizer.h"
#include "server/module/container.h"
#include "server/module/invalid.h"

namespace shunter::module {
namespace {

constexpr uint64_t kMaxTextSize = uint64_t{256} << 20;

// Bare where it can be, since editors recognise "file:line".
std::string Show(const std::filesystem::path& path) {
  const std::string& text = path.native();
  return std::ranges::any_of(text, absl::ascii_iscntrl) ? Quote(text) : text;
}

absl::StatusOr<std::string> FromUtf16(std::string text) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return Invalid("save the manifest as UTF-8");
  const std::unique_ptr<void, decltype(&iconv_close)> owner(converter, &iconv_close);
  std::string result(2 * text.size(), '\0');
  char* from = text.data();
  char* to = result.data();
  size_t unread = text.size();
  size_t room = result.size();
  if (iconv(converter, &from, &unread, &to, &room) == static_cast<size_t>(-1)) {
    return Invalid("the manifest is not valid UTF-16 at byte ", text.size() - unread);
  }
  result.resize(result.size() - room);
  return result;
}

absl::StatusOr<std::string> ToPlainText(std::string text) {
  if (const Header header; text.starts_with({header.magic.data(), header.magic.size()})) {
    return Invalid("this is a packed module, not a text manifest");
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    ASSIGN_OR_RETURN(text, FromUtf16(std::move(text)));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.ends_with('\x1A')) text.pop_back();
  if (text.find('\0') != std::string::npos) {
    return Invalid("the manifest holds a zero byte; save it as UTF-8 text");
  }
  if (std::ranges::all_of(text, absl::ascii_isspace)) return Invalid("the manifest is empty");
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

// Later errors are mostly echoes of the first.
struct FirstError : google::protobuf::io::ErrorCollector {
  void AddError(int line, int column, const std::string& message) override {
    if (!text.empty()) return;
    text = absl::StrCat(line + 1, ":", column + 1, ": ", message.substr(0, 400));
    std::ranges::replace_if(text, absl::ascii_iscntrl, '?');
    if (message.starts_with("Expected string, got")) {
      text += " (names and expressions go in quotes, even plain numbers)";
    } else if (message.starts_with("Interpreting non ascii")) {
      text += " (look for a curly quote or a no-break space)";
    }
  }

  std::string text;
};

}  // namespace

absl::StatusOr<TextManifest> TextManifest::Read(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string contents, ReadFile(path, kMaxTextSize));
  const absl::StatusOr<std::string> text = ToPlainText(std::move(contents));
  if (!text.ok()) return WithContext(text.status(), Show(path));
  TextManifest manifest;
  manifest.path_ = path;
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.WriteLocationsTo(manifest.locations_.get());
  if (!parser.ParseFromString(*text, &manifest.message_) || !error.text.empty()) {
    return Invalid(Show(path), ":", error.text);
  }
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
    const int count = message->GetReflection()->FieldSize(*message, field);
    // Elements written as one list, "field: [{...}, {...}]", have a single location between them.
    if (locations->GetLocation(field, count - 1).line >= 0) {
      line = absl::StrCat(":", locations->GetLocation(field, step.index).line + 1);
    }
    locations = locations->GetTreeForNested(field, step.index);
    if (locations == nullptr) break;
    message = &message->GetReflection()->GetRepeatedMessage(*message, field, step.index);
    type = field->message_type();
  }
  return WithContext(status, Show(path_) + line);
}

}  // namespace shunter::module
