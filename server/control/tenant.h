#pragma once

#include <cstdint>
#include <string>

namespace shunter::control {

// A limit of zero means none.
struct TenantSettings {
  std::string name = "default";
  // Of its share of each device's time.
  uint32_t weight = 1;
  int32_t max_priority = 100;
  // On each device. The workers enforce these two.
  uint32_t max_unfinished = 0;
  uint64_t memory_bytes = 0;
  // Of the modules that it has named or holds.
  uint64_t module_bytes = 0;
  uint32_t max_sessions = 0;
};

}  // namespace shunter::control
