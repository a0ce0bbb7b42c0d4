#include "server/api/kserve/rest_routes.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/status.h"
#include "server/api/kserve/limits.h"
#include "server/api/kserve/rest_control.h"
#include "server/api/kserve/rest_infer.h"
#include "server/api/kserve/utf8.h"
#include "server/control/limits.h"

namespace shunter::api::kserve {
namespace {

struct Route {
  // As an Allow header lists them.
  std::string_view methods;
  // NAME and VERSION each match one segment.
  std::string_view pattern;
  RestResult (*answer)(const RestCall&);
};

RestResult Infer(const RestCall& call) {
  return RestInfer(call.endpoint, call.name, call.version, call.http);
}

// The first that matches is taken.
constexpr auto kRoutes = std::to_array<Route>({
    {"POST", "/v2/models/NAME/infer", Infer},
    {"POST", "/v2/models/NAME/versions/VERSION/infer", Infer},
    {"GET", "/v2", ServerMetadata},
    {"GET", "/v2/health/live", ServerLive},
    {"GET", "/v2/health/ready", ServerReady},
    {"GET", "/v2/models/stats", ModelStatistics},
    {"GET", "/v2/models/NAME", ModelMetadata},
    {"GET", "/v2/models/NAME/ready", ModelReady},
    {"GET", "/v2/models/NAME/config", ModelConfig},
    {"GET", "/v2/models/NAME/stats", ModelStatistics},
    {"GET", "/v2/models/NAME/versions/VERSION", ModelMetadata},
    {"GET", "/v2/models/NAME/versions/VERSION/ready", ModelReady},
    {"GET", "/v2/models/NAME/versions/VERSION/config", ModelConfig},
    {"GET", "/v2/models/NAME/versions/VERSION/stats", ModelStatistics},
    {"POST", "/v2/repository/index", RepositoryIndex},
    {"POST", "/v2/repository/models/NAME/load", LoadModel},
    {"POST", "/v2/repository/models/NAME/unload", UnloadModel},
    {"GET", "/v2/systemsharedmemory/status", SystemRegionStatus},
    {"GET", "/v2/systemsharedmemory/region/NAME/status", SystemRegionStatus},
    {"POST", "/v2/systemsharedmemory/region/NAME/register", RegisterSystemRegion},
    {"POST", "/v2/systemsharedmemory/unregister", UnregisterSystemRegion},
    {"POST", "/v2/systemsharedmemory/region/NAME/unregister", UnregisterSystemRegion},
    {"GET", "/v2/cudasharedmemory/status", CudaRegionStatus},
    {"GET", "/v2/cudasharedmemory/region/NAME/status", CudaRegionStatus},
    {"POST", "/v2/cudasharedmemory/region/NAME/register", RegisterCudaRegion},
    {"POST", "/v2/cudasharedmemory/unregister", UnregisterCudaRegion},
    {"POST", "/v2/cudasharedmemory/region/NAME/unregister", UnregisterCudaRegion},
    {"GET, POST", "/v2/trace/setting", TraceSettings},
    {"GET, POST", "/v2/models/NAME/trace/setting", TraceSettings},
    {"GET, POST", "/v2/logging", LogSettings},
});

struct Match {
  const Route* route = nullptr;
  std::string_view name;
  std::string_view version;
};

// Removes a slash and what follows it up to the next.
std::string_view TakeSegment(std::string_view& path) {
  const std::string_view segment = path.substr(1, path.find('/', 1) - 1);
  path.remove_prefix(segment.size() + 1);
  return segment;
}

Match FindRoute(std::string_view whole) {
  if (whole.ends_with('/')) whole.remove_suffix(1);
  for (const Route& route : kRoutes) {
    Match match = {&route};
    std::string_view path = whole;
    std::string_view pattern = route.pattern;
    bool same = true;
    while (same && path.starts_with('/') && !pattern.empty()) {
      const std::string_view given = TakeSegment(path);
      const std::string_view wanted = TakeSegment(pattern);
      if (wanted == "NAME" || wanted == "VERSION") {
        (wanted == "NAME" ? match.name : match.version) = given;
        same = !given.empty();
      } else {
        same = given == wanted;
      }
    }
    if (same && path.empty() && pattern.empty()) return match;
  }
  return {};
}

absl::StatusOr<std::string> Unescape(std::string_view segment) {
  std::string text;
  for (size_t index = 0; index < segment.size(); ++index) {
    auto byte = static_cast<uint8_t>(segment[index]);
    if (byte == '%') {
      const char* digits = segment.data() + index + 1;
      if (index + 2 >= segment.size() ||
          std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) {
        return absl::InvalidArgumentError(Quote(segment) + " in the path has a bad % escape");
      }
      index += 2;
    }
    text.push_back(static_cast<char>(byte));
  }
  if (IsUtf8(text)) return text;
  return absl::InvalidArgumentError(Quote(segment) + " in the path is not UTF-8");
}

RestResult Dispatch(Endpoint& endpoint, const HttpRequest& request) {
  const Match match = FindRoute(request.path);
  if (match.route == nullptr)
    return absl::NotFoundError("there is no route " + Quote(request.path));
  const std::string_view methods = match.route->methods;
  if ((request.method != "GET" && request.method != "POST") ||
      methods.find(request.method) == std::string_view::npos) {
    HttpResponse refusal =
        HttpResponse::Error(405, Quote(request.path) + " takes " + std::string(methods) + ", not " +
                                     Quote(request.method));
    refusal.headers.emplace_back("Allow", methods);
    return refusal;
  }
  RestCall call = {endpoint, request};
  ASSIGN_OR_RETURN(call.name, Unescape(match.name));
  ASSIGN_OR_RETURN(call.version, Unescape(match.version));
  return match.route->answer(call);
}

}  // namespace

uint64_t RestBodyLimit(std::string_view path) {
  const Route* route = FindRoute(path).route;
  return route != nullptr && route->answer == Infer ? control::kMaxMessageBytes : kMaxControlBytes;
}

HttpResponse AnswerRest(Endpoint& endpoint, const HttpRequest& request) {
  RestResult response = Dispatch(endpoint, request);
  return response.ok() ? *std::move(response) : HttpResponse::Error(response.status());
}

}  // namespace shunter::api::kserve
