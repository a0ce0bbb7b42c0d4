// Each setting's name, type and range, for the command line and the file alike. A setting's type
// name says what the file may give for it: see ConfigFile::Apply.
#pragma once

#include <CLI/CLI.hpp>

#include "server/api/config/settings.h"

namespace shunter::api {

void DeclareCommandLineOnly(CLI::App& app, Settings& settings);
void DeclareDaemon(CLI::App& app, Settings& settings);
void DeclareDomain(CLI::App& app, DomainSettings& domain);
// These are only in the file.
void DeclareTenant(CLI::App& app, control::TenantSettings& tenant);

}  // namespace shunter::api
