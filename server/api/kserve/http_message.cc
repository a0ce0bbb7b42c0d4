#include "server/api/kserve/http_message.h"

#include "base/status.h"
#include "server/api/kserve/json_writer.h"

namespace shunter::api::kserve {
namespace {

int HttpStatusOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kInternal:
    case absl::StatusCode::kDataLoss:
    case absl::StatusCode::kAborted:
      return 500;
    case absl::StatusCode::kUnimplemented:
      return 501;
    // Triton calls a full queue and a wait that is too long "unavailable" too.
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kDeadlineExceeded:
      return 503;
    default:
      return 400;
  }
}

}  // namespace

HttpResponse HttpResponse::Json(std::string json) {
  HttpResponse response;
  response.parts.push_back(std::move(json));
  return response;
}

HttpResponse HttpResponse::Error(int status, std::string_view message) {
  std::string json = "{\"error\":";
  WriteString(Printable(message), json);
  HttpResponse response = Json(json + "}");
  response.status = status;
  return response;
}

HttpResponse HttpResponse::Error(const absl::Status& failure) {
  return Error(HttpStatusOf(failure.code()), {failure.message().data(), failure.message().size()});
}

}  // namespace shunter::api::kserve
