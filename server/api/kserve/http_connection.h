#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "server/api/kserve/byte_budget.h"
#include "server/api/kserve/http_message.h"
#include "server/api/kserve/http_socket.h"

namespace shunter::api::kserve {

// Called from every connection's thread.
struct HttpRoutes {
  // Asked before the body is read.
  std::function<absl::StatusOr<const Caller*>(std::string_view path, const Evidence&)> admit;
  std::function<uint64_t(std::string_view path)> body_limit;
  std::function<HttpResponse(const HttpRequest&)> answer;
};

// Answers the requests of one connection, on this thread, until it ends. Their bodies are counted
// against `bodies`.
void ServeHttp(HttpSocket& socket, const HttpRoutes& routes, ByteBudget& bodies);

}  // namespace shunter::api::kserve
