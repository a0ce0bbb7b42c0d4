// The subcommands that talk to a daemon. Each prints its result to stdout.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "shunter/client.h"

namespace shunter::cli {

absl::Status ShowDevices(const client::Client& client, bool json);
absl::Status ShowModules(const client::Client& client, bool json);

// With no name in `options`, the file's stem is the name.
absl::Status Load(const client::Client& client, const std::filesystem::path& file,
                  client::LoadOptions options);

struct RunOptions {
  std::string file;
  std::string entry_point;
  std::string device;
  // Each is NAME=FILE.npy.
  std::vector<std::string> inputs;
  std::string output_directory;
};

absl::Status Run(const client::Client& client, const RunOptions& options);

// `file` is checked before anything is recorded, and keeps its contents if the recording fails.
absl::Status Trace(const client::Client& client, double seconds, const std::filesystem::path& file);

}  // namespace shunter::cli
