// The daemon's log: one line an event, on standard error.
#pragma once

#include <string>
#include <string_view>

namespace shunter::log {

enum class Level { kDebug, kInfo, kWarning, kError };
enum class Format { kText, kJson };

// Call once, before other threads start. `source` names the process on every line.
void Configure(const std::string& source, Format format, Level least);

// Whatever `message` holds, it stays on one line, and within one JSON string.
void Write(Level level, std::string_view message);

inline void Debug(std::string_view message) { Write(Level::kDebug, message); }
inline void Info(std::string_view message) { Write(Level::kInfo, message); }
inline void Warning(std::string_view message) { Write(Level::kWarning, message); }
inline void Error(std::string_view message) { Write(Level::kError, message); }

}  // namespace shunter::log
