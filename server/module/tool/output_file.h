#pragma once

#include <filesystem>
#include <string>

#include "absl/status/status.h"
#include "base/file.h"

namespace shunter::module {

// A file that appears at its path whole or not at all.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path) : path_(std::move(path)) {}
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  absl::Status Create();
  // Open for reading and writing, after Create.
  int fd() const { return fd_.get(); }
  absl::Status Publish();

 private:
  absl::Status Failure(int error) const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  UniqueFd fd_;
  // Whether `partial_` exists. The file has no name until it is whole if the file system allows,
  // so that a killed process leaves nothing behind.
  bool named_ = false;
};

}  // namespace shunter::module
