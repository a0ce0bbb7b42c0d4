// Instruction set levels, and how one piece of code is compiled for each.
#pragma once

#include <optional>
#include <string_view>

namespace shunter::cpu {

// Each includes those before it. On x86-64 they are the psABI's levels; elsewhere only the first
// exists.
enum class Level { kBaseline, kV2, kV3, kV4 };

// The highest that this processor and operating system run.
Level HostLevel();

// The architecture's name in the module format, such as "x86-64-v3".
const char* NameOf(Level level);

// Nothing for an architecture of another kind of processor.
std::optional<Level> LevelNamed(std::string_view architecture);

// Calls `body.template operator()<bytes in a vector>()`, with the body and all that it calls
// inlined into a function that may use the level's instructions.
template <typename Body>
void RunVectorised(Level level, const Body& body);

namespace internal {

#if defined(__x86_64__)
template <typename Body>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma")]] void RunV4(
    const Body& body) {
  body.template operator()<64>();
}

template <typename Body>
[[gnu::flatten, gnu::target("avx2,fma")]] void RunV3(const Body& body) {
  body.template operator()<32>();
}
#endif

template <typename Body>
[[gnu::flatten]] void RunBaseline(const Body& body) {
  body.template operator()<16>();
}

}  // namespace internal

template <typename Body>
void RunVectorised([[maybe_unused]] Level level, const Body& body) {
#if defined(__x86_64__)
  if (level == Level::kV4) return internal::RunV4(body);
  if (level == Level::kV3) return internal::RunV3(body);
#endif
  internal::RunBaseline(body);
}

}  // namespace shunter::cpu
