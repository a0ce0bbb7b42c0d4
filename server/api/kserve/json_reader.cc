#include "server/api/kserve/json_reader.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/api/kserve/limits.h"
#include "server/api/kserve/utf8.h"

namespace shunter::api::kserve {
namespace {

bool IsNumber(std::string_view text) {
  const auto take = [&text](std::string_view choices) {
    const bool found = !text.empty() && choices.find(text[0]) != std::string_view::npos;
    if (found) text.remove_prefix(1);
    return found;
  };
  const auto take_digits = [&text] {
    const size_t before = text.size();
    while (!text.empty() && absl::ascii_isdigit(text[0])) text.remove_prefix(1);
    return text.size() < before;
  };
  take("-");
  if (text == "Infinity" || text == "NaN") return true;
  if (!take("0") && !take_digits()) return false;
  if (take(".") && !take_digits()) return false;
  if (take("eE")) {
    take("+-");
    if (!take_digits()) return false;
  }
  return text.empty();
}

}  // namespace

JsonReader::Kind JsonReader::Peek() {
  switch (Next()) {
    case '{':
      return Kind::kObject;
    case '[':
      return Kind::kArray;
    case '"':
      return Kind::kString;
    default:
      return Kind::kLiteral;
  }
}

absl::Status JsonReader::ReadObject(absl::FunctionRef<absl::Status(const std::string&)> member) {
  std::string key;
  return ReadList('{', '}', [&]() -> absl::Status {
    RETURN_IF_ERROR(ReadText(key));
    if (!Take(':')) return Expected("':'", position_);
    return Next() == 'n' ? Skip() : member(key);
  });
}

absl::Status JsonReader::ReadArray(absl::FunctionRef<absl::Status()> element) {
  return ReadList('[', ']', element);
}

absl::Status JsonReader::ReadBytes(std::string& bytes) { return ReadString(&bytes, text_.size()); }

absl::Status JsonReader::ReadText(std::string& text) {
  Next();
  const size_t start = position_;
  text.clear();
  RETURN_IF_ERROR(ReadString(&text, kMaxControlBytes));
  return IsUtf8(text) ? absl::OkStatus() : Expected("a string in UTF-8", start);
}

absl::StatusOr<std::string_view> JsonReader::ReadLiteral() {
  const std::string_view literal = TakeLiteral();
  if (IsNumber(literal) || literal == "true" || literal == "false" || literal == "null") {
    return literal;
  }
  return Expected("a value", position_ - literal.size());
}

absl::StatusOr<bool> JsonReader::ReadBool() {
  const std::string_view literal = TakeLiteral();
  if (literal == "true" || literal == "false") return literal == "true";
  return Expected("true or false", position_ - literal.size());
}

absl::StatusOr<int64_t> JsonReader::ReadSigned() {
  const std::string_view literal = TakeLiteral();
  if (const auto number = ParseNumber<int64_t>(literal)) return *number;
  return Expected("a 64-bit integer", position_ - literal.size());
}

absl::StatusOr<uint64_t> JsonReader::ReadUnsigned() {
  const std::string_view literal = TakeLiteral();
  if (const auto number = ParseNumber<uint64_t>(literal)) return *number;
  return Expected("a 64-bit integer that is not negative", position_ - literal.size());
}

absl::Status JsonReader::Skip() {
  switch (Peek()) {
    case Kind::kObject:
      return ReadObject([this](const std::string& /*key*/) { return Skip(); });
    case Kind::kArray:
      return ReadArray([this] { return Skip(); });
    case Kind::kString:
      return ReadString(nullptr, text_.size());
    default:
      return ReadLiteral().status();
  }
}

absl::Status JsonReader::ReadDocument(absl::FunctionRef<absl::Status(const std::string&)> member) {
  // Some Windows tools start a file with a byte-order mark.
  if (position_ == 0 && text_.starts_with("\xef\xbb\xbf")) position_ = 3;
  RETURN_IF_ERROR(ReadObject(member));
  Next();
  return position_ == text_.size() ? absl::OkStatus() : Expected("nothing more", position_);
}

char JsonReader::Next() {
  for (; position_ < text_.size(); ++position_) {
    const char next = text_[position_];
    if (next != ' ' && next != '\n' && next != '\r' && next != '\t') return next;
  }
  return 0;
}

bool JsonReader::Take(char expected) {
  if (Next() != expected) return false;
  ++position_;
  return true;
}

absl::Status JsonReader::ReadList(char open, char close, absl::FunctionRef<absl::Status()> item) {
  if (!Take(open)) return Expected(open == '{' ? "an object" : "an array", position_);
  if (++depth_ > kMaxJsonDepth) {
    return absl::InvalidArgumentError(absl::StrCat(
        "at byte ", position_ - 1, " the JSON is nested deeper than the limit of ", kMaxJsonDepth));
  }
  if (!Take(close)) {
    do {
      RETURN_IF_ERROR(item());
    } while (Take(','));
    if (!Take(close)) return Expected(std::string("',' or '") + close + "'", position_);
  }
  --depth_;
  return absl::OkStatus();
}

absl::Status JsonReader::ReadString(std::string* bytes, size_t limit) {
  if (!Take('"')) return Expected("a string", position_);
  const size_t start = position_;
  while (true) {
    const size_t plain = position_;
    while (position_ < text_.size() && text_[position_] != '"' && text_[position_] != '\\' &&
           static_cast<uint8_t>(text_[position_]) >= ' ') {
      ++position_;
    }
    if (position_ - start > limit) {
      return Expected("a string of at most " + FormatBytes(limit), start - 1);
    }
    if (bytes != nullptr) bytes->append(text_.substr(plain, position_ - plain));
    const size_t special = position_;
    const char next = position_ < text_.size() ? text_[position_++] : '\0';
    if (next == '"') return absl::OkStatus();
    if (next != '\\') return Expected("the rest of a string", special);
    const std::optional<uint32_t> code = TakeEscape();
    if (!code) return Expected("a valid escape", special);
    if (bytes != nullptr) AppendCharacter(*code, *bytes);
  }
}

std::optional<uint32_t> JsonReader::TakeEscape() {
  if (position_ == text_.size()) return std::nullopt;
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  const char letter = text_[position_++];
  if (const size_t index = kLetters.find(letter); index != std::string_view::npos) {
    return kMeanings[index];
  }
  const std::optional<uint32_t> high = letter == 'u' ? TakeCodeUnit() : std::nullopt;
  if (!high || *high < 0xd800 || *high > 0xdfff) return high;
  if (*high >= 0xdc00 || text_.substr(position_, 2) != "\\u") return std::nullopt;
  position_ += 2;
  const std::optional<uint32_t> low = TakeCodeUnit();
  if (!low || *low < 0xdc00 || *low > 0xdfff) return std::nullopt;
  return 0x10000 + ((*high - 0xd800) << 10) + (*low - 0xdc00);
}

std::optional<uint32_t> JsonReader::TakeCodeUnit() {
  constexpr size_t kDigits = 4;
  if (text_.size() - position_ < kDigits) return std::nullopt;
  const char* digits = text_.data() + position_;
  uint32_t unit = 0;
  if (std::from_chars(digits, digits + kDigits, unit, 16).ptr != digits + kDigits) {
    return std::nullopt;
  }
  position_ += kDigits;
  return unit;
}

std::string_view JsonReader::TakeLiteral() {
  Next();
  const size_t start = position_;
  for (; position_ < text_.size(); ++position_) {
    const char next = text_[position_];
    if (!absl::ascii_isalnum(next) && next != '.' && next != '-' && next != '+') break;
  }
  return text_.substr(start, position_ - start);
}

absl::Status JsonReader::Expected(const std::string& what, size_t position) const {
  constexpr size_t kShown = 24;
  return absl::InvalidArgumentError(
      absl::StrCat("expected ", what, " at byte ", position, " of the JSON, but found ",
                   position < text_.size() ? Quote(text_.substr(position, kShown)) : "its end"));
}

}  // namespace shunter::api::kserve
