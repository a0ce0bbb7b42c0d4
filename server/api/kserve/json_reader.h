#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace shunter::api::kserve {

// Reads JSON one value at a time and builds no tree, so a tensor costs only its own bytes. It also
// takes NaN, Infinity and -Infinity, which Triton's clients send and JSON libraries refuse.
class JsonReader {
 public:
  // A literal is a number, true, false or null.
  enum class Kind { kObject, kArray, kString, kLiteral };

  // Starts at `position`. Errors give positions in all of `text`, which must outlive the reader.
  explicit JsonReader(std::string_view text, size_t position = 0)
      : text_(text), position_(position) {}

  size_t position() const { return position_; }
  // What the next value would be, if it is valid.
  Kind Peek();

  // Each callback must read or skip exactly one value. Members that are null are left out.
  absl::Status ReadObject(absl::FunctionRef<absl::Status(const std::string& key)> member);
  absl::Status ReadArray(absl::FunctionRef<absl::Status()> element);
  // Appends a string's bytes, whatever they are.
  absl::Status ReadBytes(std::string& bytes);
  // A string in UTF-8 of at most kMaxControlBytes.
  absl::Status ReadText(std::string& text);
  absl::StatusOr<std::string_view> ReadLiteral();
  absl::StatusOr<bool> ReadBool();
  absl::StatusOr<int64_t> ReadSigned();
  absl::StatusOr<uint64_t> ReadUnsigned();
  absl::Status Skip();

  // Reads an object that is all of the text.
  absl::Status ReadDocument(absl::FunctionRef<absl::Status(const std::string& key)> member);

 private:
  // Both pass over white space first. Next gives 0 at the end.
  char Next();
  bool Take(char expected);
  absl::Status ReadList(char open, char close, absl::FunctionRef<absl::Status()> item);
  // A null `bytes` discards them.
  absl::Status ReadString(std::string* bytes, size_t limit);
  std::optional<uint32_t> TakeEscape();
  std::optional<uint32_t> TakeCodeUnit();
  std::string_view TakeLiteral();
  absl::Status Expected(const std::string& what, size_t position) const;

  const std::string_view text_;
  size_t position_;
  int depth_ = 0;
};

// Nothing unless all of `text` is a number that the type holds.
template <typename Number>
std::optional<Number> ParseNumber(std::string_view text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace shunter::api::kserve
