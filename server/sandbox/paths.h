// The files that a worker and its drivers need.
#pragma once

#include <filesystem>
#include <vector>

namespace shunter::sandbox {

// Each is a file, or a folder with all that lies below it. One that does not exist is left out.
struct Paths {
  std::vector<std::filesystem::path> readable;
  // These can be written too, but nothing can be made or removed there.
  std::vector<std::filesystem::path> writable;
  // Folders in which it may do anything.
  std::vector<std::filesystem::path> own;
};

// The system's libraries and descriptions of itself, and whatever the environment names for the
// loader and the drivers. With `gpu`, the device files too.
Paths ListSystemPaths(bool gpu);

}  // namespace shunter::sandbox
