#include "server/module/text_format.h"

#include <iconv.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "google/protobuf/io/tokenizer.h"
#include "server/module/invalid.h"

namespace shunter::module {
namespace {

absl::StatusOr<std::string> FromUtf16(std::string text) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return Invalid("save the file as UTF-8");
  const std::unique_ptr<void, decltype(&iconv_close)> owner(converter, &iconv_close);
  std::string result(2 * text.size(), '\0');
  char* from = text.data();
  char* to = result.data();
  size_t unread = text.size();
  size_t room = result.size();
  if (iconv(converter, &from, &unread, &to, &room) == static_cast<size_t>(-1)) {
    return Invalid("the file is not valid UTF-16 at byte ", text.size() - unread);
  }
  result.resize(result.size() - room);
  return result;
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

absl::StatusOr<std::string> ToPlainText(std::string text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    ASSIGN_OR_RETURN(text, FromUtf16(std::move(text)));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.ends_with('\x1A')) text.pop_back();
  if (text.find('\0') != std::string::npos) {
    return Invalid("the file holds a zero byte; save it as UTF-8 text");
  }
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

absl::Status ParseText(const std::string& text, const std::string& label,
                       google::protobuf::Message& message,
                       google::protobuf::TextFormat::ParseInfoTree* locations) {
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  // Each level takes stack.
  parser.SetRecursionLimit(64);
  parser.WriteLocationsTo(locations);
  if (parser.ParseFromString(text, &message) && error.text.empty()) return absl::OkStatus();
  return Invalid(label, ":", error.text);
}

}  // namespace shunter::module
