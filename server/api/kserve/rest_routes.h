#pragma once

#include <cstdint>
#include <string_view>

#include "server/api/kserve/http_message.h"

namespace shunter::api::kserve {

class Endpoint;

// What a request for `path` asks of its caller, whatever its method.
Need RestNeed(std::string_view path);

// The most bytes that the body of a request for `path` may have.
uint64_t RestBodyLimit(std::string_view path);

// Answers a request for one of the routes under /v2, or says that there is no such route. It waits
// for inferences and loads.
HttpResponse AnswerRest(Endpoint& endpoint, const HttpRequest& request);

}  // namespace shunter::api::kserve
