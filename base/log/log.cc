#include "base/log/log.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <array>

#include "base/status.h"

namespace shunter::log {
namespace {

// The pattern flag for a message inside a JSON string. Write() has left only printable ASCII.
class JsonMessage : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& line) override {
    for (const char character : message.payload) {
      if (character == '"' || character == '\\') line.push_back('\\');
      line.push_back(character);
    }
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JsonMessage>();
  }
};

spdlog::level::level_enum ToSpdlog(Level level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  return kLevels.at(static_cast<size_t>(level));
}

}  // namespace

void Configure(const std::string& source, Format format, Level least) {
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<JsonMessage>('*').set_pattern(
      format == Format::kJson
          ? R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l","source":"%n","message":"%*"})"
          : "%Y-%m-%dT%H:%M:%S.%fZ %-7l %n: %v");
  auto logger =
      std::make_shared<spdlog::logger>(source, std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_formatter(std::move(formatter));
  logger->set_level(ToSpdlog(least));
  spdlog::set_default_logger(std::move(logger));
}

void Write(Level level, std::string_view message) {
  if (!spdlog::should_log(ToSpdlog(level))) return;
  const std::string line = Printable(message);
  spdlog::default_logger_raw()->log(ToSpdlog(level), spdlog::string_view_t(line));
}

}  // namespace shunter::log
