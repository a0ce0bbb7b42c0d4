#pragma once

#include <cstdint>

namespace shunter::stand_in {

// The card's memory is the host's, at addresses with this bit set. So code that takes one kind for
// the other crashes, as it would with a real card.
inline constexpr uint64_t kOnCard = uint64_t{1} << 62;

inline char* BytesAt(uint64_t address) { return reinterpret_cast<char*>(address & ~kOnCard); }

}  // namespace shunter::stand_in
