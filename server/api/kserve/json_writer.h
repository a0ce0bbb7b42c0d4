// Appends JSON values to a string, in the forms that Triton gives them.
#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <string>
#include <string_view>

namespace google::protobuf {
class Message;
}

namespace shunter::api::kserve {

// Bytes that are not UTF-8 become U+FFFD.
void WriteString(std::string_view text, std::string& json);

// Reads back exactly. What is not finite is NaN, Infinity or -Infinity.
void WriteNumber(double number, std::string& json);

template <std::integral Integer>
void WriteNumber(Integer number, std::string& json) {
  if constexpr (std::same_as<Integer, bool>) {
    json.append(number ? "true" : "false");
  } else {
    std::array<char, 24> digits;
    json.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  }
}

// Unlike protobuf's own JSON, it has 64-bit integers as numbers. Fields keep their names, and are
// there even at their defaults, but for messages and choices that are not set.
void WriteMessage(const google::protobuf::Message& message, std::string& json);

// Starts the next element or member: adds a comma unless it is the first.
void WriteSeparator(std::string& json);
// Starts the next member, up to its colon.
void WriteKey(std::string_view key, std::string& json);

}  // namespace shunter::api::kserve
