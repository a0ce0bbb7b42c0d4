// HTTP requests and responses as the routes see them, free of the library that carries them.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/api/access/gate.h"

namespace shunter::api::kserve {

// Where the JSON ends in a body that has binary tensors after it.
inline constexpr const char* kJsonLengthHeader = "Inference-Header-Content-Length";

struct HttpRequest {
  // HEAD comes as GET.
  std::string_view method;
  // Without the query, and with its escapes still in it.
  std::string_view path;
  // The value of kJsonLengthHeader.
  std::optional<std::string> json_length;
  // Inflated.
  std::string_view body;
  // Whether the client has gone, or the server is stopping. It makes a system call.
  std::function<bool()> abandoned;
  const Caller* caller = nullptr;
};

struct HttpResponse {
  static HttpResponse Json(std::string json);
  // {"error": message}.
  static HttpResponse Error(int status, std::string_view message);
  // With the HTTP status that Triton gives to such a failure.
  static HttpResponse Error(const absl::Status& failure);

  int status = 200;
  const char* content_type = "application/json";
  // Sent one after another, so that tensors need not be joined.
  std::vector<std::string> parts;
  std::vector<std::pair<const char*, std::string>> headers;
  // Kept until the response has been written.
  std::shared_ptr<void> held;
};

}  // namespace shunter::api::kserve
