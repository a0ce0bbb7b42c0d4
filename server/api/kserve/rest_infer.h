#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/api/kserve/endpoint.h"
#include "server/api/kserve/http_message.h"

namespace shunter::api::kserve {

// Runs an inference that came by HTTP, and waits for it.
absl::StatusOr<HttpResponse> RestInfer(Endpoint& endpoint, const std::string& model,
                                       const std::string& version, const HttpRequest& http);

}  // namespace shunter::api::kserve
