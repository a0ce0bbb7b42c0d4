// What the benchmark programs share.
#pragma once

#include <algorithm>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "base/status.h"

namespace shunter::bench {

// Times `count` calls, after a tenth as many to warm up, each of which does `items` things. Gives
// the microseconds for one of those, as JSON.
absl::StatusOr<std::string> Percentiles(uint64_t count, uint64_t items, const auto& call) {
  std::vector<double> times;
  const uint64_t warm_up = count / 10 + 1;
  for (uint64_t index = 0; index < warm_up + count; ++index) {
    const Time start = Clock::now();
    RETURN_IF_ERROR(call());
    const std::chrono::duration<double, std::micro> taken = Clock::now() - start;
    if (index >= warm_up) times.push_back(taken.count() / items);
  }
  std::ranges::sort(times);
  return absl::StrFormat(R"({"p50": %.3f, "p99": %.3f})", times[count / 2],
                         times[count * 99 / 100]);
}

// Zero if `word` is not a number.
inline uint64_t NumberOf(const char* word) {
  uint64_t number = 0;
  return absl::SimpleAtoi(word, &number) ? number : 0;
}

// Prints the result, and gives the exit status.
inline int Report(const absl::StatusOr<std::string>& result) {
  (result.ok() ? std::cout << *result : std::cerr << result.status()) << '\n';
  return result.ok() ? 0 : 1;
}

}  // namespace shunter::bench
