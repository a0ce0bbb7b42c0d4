// A module's name or id may be followed by "@PIN". It then finds the module only while that has the
// pin, so a client that remembers what a name stood for is told when that has changed. A module has
// two pins: its id, and that of its lengths.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shunter::ipc {

inline constexpr std::string_view kLengthsPrefix = "lengths-";

// A repository's model may have an '@' in its name, so what follows must read as a pin.
inline std::string_view WithoutPin(std::string_view reference) {
  constexpr size_t kIdLength = 64;
  const size_t mark = reference.rfind('@');
  if (mark == std::string_view::npos) return reference;
  const std::string_view pin = reference.substr(mark + 1);
  const bool is_id = pin.size() == kIdLength &&
                     pin.find_first_not_of("0123456789abcdef") == std::string_view::npos;
  return is_id || pin.starts_with(kLengthsPrefix) ? reference.substr(0, mark) : reference;
}

inline std::string WithPin(std::string_view reference, std::string_view pin) {
  return std::string(WithoutPin(reference)).append("@").append(pin);
}

// Modules share it if the same outputs have the same lengths, which is all that a call's bindings
// leave unchecked. `entry_points` are a manifest's, or signatures.
std::string PinOfLengths(const auto& entry_points) {
  // FNV-1a.
  uint64_t hash = 0xcbf29ce484222325;
  for (const auto& entry_point : entry_points) {
    for (const auto& output : entry_point.outputs()) {
      if (output.length().empty()) continue;
      const std::string text = entry_point.name() + '/' + output.name() + '/' + output.length();
      for (const char byte : text + '\n') {
        hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
      }
    }
  }
  return std::string(kLengthsPrefix) + std::to_string(hash);
}

}  // namespace shunter::ipc
