#pragma once

#include <filesystem>
#include <fstream>
#include <span>
#include <string>

#include "google/protobuf/stubs/logging.h"
#include "gtest/gtest.h"

namespace shunter::test {

// Makes a failed expectation a crash, and writes `seeds` into the corpus, which is the last of
// libFuzzer's arguments if that is a directory.
inline void StartFuzzing(std::span<char*> arguments, std::span<const std::string> seeds) {
  GTEST_FLAG_SET(throw_on_failure, true);
  google::protobuf::SetLogHandler(nullptr);
  const std::filesystem::path corpus = arguments.back();
  if (!std::filesystem::is_directory(corpus)) return;
  for (size_t index = 0; index < seeds.size(); ++index) {
    std::ofstream(corpus / ("seed" + std::to_string(index)), std::ios::binary) << seeds[index];
  }
}

}  // namespace shunter::test
