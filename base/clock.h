// Monotonic time. Code that decides by time takes it as an argument, so tests can supply their own.
#pragma once

#include <chrono>

namespace shunter {

// The same in every process on the machine.
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Time kNever = Time::max();

// One turn of a spin that keeps the core.
inline void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace shunter
