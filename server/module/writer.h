#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/module/module.h"

namespace shunter::module {

// The bytes for each Data::file of a manifest. Large ones are best mapped.
using Files = std::map<std::string, std::span<const std::byte>>;

// Writes a module into `fd`, an empty file open for reading and writing, then opens and so verifies
// it. Equal contents are stored once, and the same arguments always give the same bytes.
absl::StatusOr<std::shared_ptr<const Module>> WriteModule(v1::Manifest manifest, const Files& files,
                                                          int fd);

}  // namespace shunter::module
