#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace shunter::cli {

struct Screen {
  size_t columns = SIZE_MAX;
  size_t lines = SIZE_MAX;
  bool colour = false;
};

// The lines of `shunter top`, from two overviews. Rates are over the time between them. No byte of
// theirs reaches the terminal as a control character.
absl::StatusOr<std::vector<std::string>> DrawTop(const std::string& before, const std::string& now,
                                                 const Screen& screen);

}  // namespace shunter::cli
