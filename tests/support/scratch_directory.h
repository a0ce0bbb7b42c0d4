#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "gtest/gtest.h"

namespace shunter::test {

// A new directory that lasts as long as this does.
struct ScratchDirectory {
  ScratchDirectory() {
    std::string pattern = testing::TempDir() + "shunter-XXXXXX";
    path = mkdtemp(pattern.data());
  }
  ScratchDirectory(const ScratchDirectory&) = delete;
  ~ScratchDirectory() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

}  // namespace shunter::test
