#include "server/api/kserve/utf8.h"

#include <array>
#include <bit>

namespace shunter::api::kserve {
namespace {

// By length in bytes: the lowest code that needs so many.
constexpr std::array<uint32_t, 5> kLowestCode = {0, 0, 0x80, 0x800, 0x10000};

}  // namespace

size_t CharacterLength(std::string_view text) {
  if (text.empty()) return 0;
  const auto first = static_cast<uint8_t>(text[0]);
  const size_t length = std::countl_one(first);
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  uint32_t code = first & (0x7f >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < kLowestCode[length] || code > 0x10ffff || surrogate ? 0 : length;
}

bool IsUtf8(std::string_view text) {
  while (const size_t length = CharacterLength(text)) text.remove_prefix(length);
  return text.empty();
}

void AppendCharacter(uint32_t code, std::string& text) {
  int length = 4;
  while (code < kLowestCode[length]) --length;
  const uint32_t marker = length == 1 ? 0 : 0xff00 >> length;
  text.push_back(static_cast<char>(marker | code >> 6 * (length - 1)));
  for (int shift = 6 * (length - 2); shift >= 0; shift -= 6) {
    text.push_back(static_cast<char>(0x80 | (code >> shift & 0x3f)));
  }
}

}  // namespace shunter::api::kserve
