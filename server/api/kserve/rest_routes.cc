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
  Need need;
  RestResult (*answer)(const RestCall&);
};

RestResult Infer(const RestCall& call) {
  return RestInfer(call.endpoint, call.name, call.version, call.http);
}

// The first that matches is taken.
constexpr auto kRoutes = std::to_array<Route>({
    {"POST", "/v2/models/NAME/infer", Need::kInvoke, Infer},
    {"POST", "/v2/models/NAME/versions/VERSION/infer", Need::kInvoke, Infer},
    {"GET", "/v2", Need::kAnyRole, ServerMetadata},
    {"GET", "/v2/health/live", Need::kNothing, ServerLive},
    {"GET", "/v2/health/ready", Need::kNothing, ServerReady},
    {"GET", "/v2/models/stats", Need::kAnyRole, ModelStatistics},
    {"GET", "/v2/models/NAME", Need::kAnyRole, ModelMetadata},
    {"GET", "/v2/models/NAME/ready", Need::kAnyRole, ModelReady},
    {"GET", "/v2/models/NAME/config", Need::kAnyRole, ModelConfig},
    {"GET", "/v2/models/NAME/stats", Need::kAnyRole, ModelStatistics},
    {"GET", "/v2/models/NAME/versions/VERSION", Need::kAnyRole, ModelMetadata},
    {"GET", "/v2/models/NAME/versions/VERSION/ready", Need::kAnyRole, ModelReady},
    {"GET", "/v2/models/NAME/versions/VERSION/config", Need::kAnyRole, ModelConfig},
    {"GET", "/v2/models/NAME/versions/VERSION/stats", Need::kAnyRole, ModelStatistics},
    {"POST", "/v2/repository/index", Need::kAnyRole, RepositoryIndex},
    {"POST", "/v2/repository/models/NAME/load", Need::kLoad, LoadModel},
    {"POST", "/v2/repository/models/NAME/unload", Need::kLoad, UnloadModel},
    {"GET", "/v2/systemsharedmemory/status", Need::kInvoke, SystemRegionStatus},
    {"GET", "/v2/systemsharedmemory/region/NAME/status", Need::kInvoke, SystemRegionStatus},
    {"POST", "/v2/systemsharedmemory/region/NAME/register", Need::kInvoke, RegisterSystemRegion},
    {"POST", "/v2/systemsharedmemory/unregister", Need::kInvoke, UnregisterSystemRegion},
    {"POST", "/v2/systemsharedmemory/region/NAME/unregister", Need::kInvoke,
     UnregisterSystemRegion},
    {"GET", "/v2/cudasharedmemory/status", Need::kInvoke, CudaRegionStatus},
    {"GET", "/v2/cudasharedmemory/region/NAME/status", Need::kInvoke, CudaRegionStatus},
    {"POST", "/v2/cudasharedmemory/region/NAME/register", Need::kInvoke, RegisterCudaRegion},
    {"POST", "/v2/cudasharedmemory/unregister", Need::kInvoke, UnregisterCudaRegion},
    {"POST", "/v2/cudasharedmemory/region/NAME/unregister", Need::kInvoke, UnregisterCudaRegion},
    {"GET, POST", "/v2/trace/setting", Need::kAdmin, TraceSettings},
    {"GET, POST", "/v2/models/NAME/trace/setting", Need::kAdmin, TraceSettings},
    {"GET, POST", "/v2/logging", Need::kAdmin, LogSettings},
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

Need RestNeed(std::string_view path) {
  const Route* route = FindRoute(path).route;
  return route != nullptr ? route->need : Need::kAnyRole;
}

uint64_t RestBodyLimit(std::string_view path) {
  const Route* route = FindRoute(path).route;
  return route != nullptr && route->answer == Infer ? control::kMaxMessageBytes : kMaxControlBytes;
}

HttpResponse AnswerRest(Endpoint& endpoint, const HttpRequest& request) {
  RestResult response = Dispatch(endpoint, request);
  return response.ok() ? *std::move(response) : HttpResponse::Error(response.status());
}

}  // namespace shunter::api::kserve
