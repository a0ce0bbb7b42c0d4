#include "server/api/config/settings.h"

#include <optional>

#include "base/status.h"
#include "server/api/config/config_file.h"
#include "server/api/config/flags.h"
#include "server/api/config/tenancy.h"

namespace shunter::api {
namespace {

// Changes only the settings whose flags are given. Gives an exit code if the program is done.
std::optional<int> ApplyFlags(int argc, char** argv, Settings& settings, DomainSettings& usual) {
  CLI::App app("Owns this machine's GPUs and NUMA nodes, and runs compiled modules on them.",
               "shunterd");
  DeclareCommandLineOnly(app, settings);
  DeclareDomain(app, usual);
  DeclareDaemon(app, settings);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  std::erase_if(settings.origins.in_file,
                [&](const auto& entry) { return app.count("--" + entry.first) > 0; });
  usual.origins = settings.origins;
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::variant<Settings, int>> ReadSettings(int argc, char** argv) {
  Settings settings;
  DomainSettings usual;
  if (const std::optional<int> code = ApplyFlags(argc, argv, settings, usual)) return *code;
  if (settings.config.empty()) {
    settings.domains = {std::move(usual)};
    return settings;
  }
  ASSIGN_OR_RETURN(const ConfigFile file, ConfigFile::Read(settings.config));
  CLI::App options;
  DeclareDomain(options, usual);
  DeclareDaemon(options, settings);
  RETURN_IF_ERROR(file.Apply(file.top(), options, settings.origins));
  // Again, so that they override the file.
  ApplyFlags(argc, argv, settings, usual);
  RETURN_IF_ERROR(ReadTenancy(file, std::move(usual), settings));
  return settings;
}

}  // namespace shunter::api
