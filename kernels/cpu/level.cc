#include "kernels/cpu/level.h"

#include <array>

namespace shunter::cpu {
namespace {

#if defined(__x86_64__)
constexpr std::array kNames = {"x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"};
#else
constexpr std::array kNames = {"aarch64"};
#endif

}  // namespace

Level HostLevel() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("x86-64-v4")) return Level::kV4;
  if (__builtin_cpu_supports("x86-64-v3")) return Level::kV3;
  if (__builtin_cpu_supports("x86-64-v2")) return Level::kV2;
#endif
  return Level::kBaseline;
}

const char* NameOf(Level level) { return kNames.at(static_cast<size_t>(level)); }

std::optional<Level> LevelNamed(std::string_view architecture) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (architecture == kNames[i]) return static_cast<Level>(i);
  }
  return std::nullopt;
}

}  // namespace shunter::cpu
