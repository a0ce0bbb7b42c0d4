#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace shunter::api::kserve {

// The length of the character that `text` starts with, or 0 if it does not start with one.
size_t CharacterLength(std::string_view text);

bool IsUtf8(std::string_view text);

// `code` is at most 0x10ffff, and is not a surrogate.
void AppendCharacter(uint32_t code, std::string& text);

}  // namespace shunter::api::kserve
