#pragma once

#include "server/api/config/config_file.h"
#include "server/api/config/settings.h"

namespace shunter::api {

// Reads the file's domains, tenants and credentials into `settings`. `usual` is the default domain,
// from which the others take their devices and memory budget unless they have their own.
absl::Status ReadTenancy(const ConfigFile& file, DomainSettings usual, Settings& settings);

}  // namespace shunter::api
