#include "server/api/kserve/http_connection.h"

#include <httplib.h>

#include <limits>

#include "absl/strings/match.h"
#include "base/status.h"
#include "server/api/kserve/json_reader.h"
#include "server/api/kserve/limits.h"

namespace shunter::api::kserve {
namespace {

class SocketStream final : public httplib::Stream {
 public:
  explicit SocketStream(HttpSocket& socket) : socket_(socket) {}

  // Reads and writes do their own waiting.
  bool is_readable() const override { return true; }
  bool is_writable() const override { return true; }
  ssize_t read(char* bytes, size_t size) override { return socket_.Read(bytes, size); }
  ssize_t write(const char* bytes, size_t size) override {
    return socket_.Write({bytes, size}) ? static_cast<ssize_t>(size) : -1;
  }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return socket_.fd(); }

 private:
  HttpSocket& socket_;
};

// cpp-httplib parses and frames the messages of one connection. Its own loop over a connection is
// not used: that polls while idle, cannot be woken to stop, takes headers without end, and reads a
// refused body as the next request.
class Connection final : private httplib::Server {
 public:
  Connection(HttpSocket& socket, const HttpRoutes& routes, ByteBudget& bodies)
      : socket_(socket), routes_(routes), bodies_(bodies) {
    // With no socket here, the library takes itself to be stopping and sends no content.
    svr_sock_ = socket.fd();
    // These two only fill in the Keep-Alive header.
    set_keep_alive_timeout(kHttpIdleTime.count());
    set_keep_alive_max_count(std::numeric_limits<int32_t>::max());
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (!refusal_ && body_unread_ && request.method == "POST") return HandlerResponse::Unhandled;
      Send(refusal_ ? *std::move(refusal_) : Answer(request, {}), response);
      return HandlerResponse::Handled;
    });
    Post("/", [this](const httplib::Request& request, httplib::Response& response,
                     const httplib::ContentReader& reader) {
      Send(ReadAndAnswer(request, reader), response);
    });
    set_error_handler(Handler([this](const httplib::Request&, httplib::Response& response) {
      if (answered_) return;
      const std::string message = response.status >= 500
                                      ? "the server failed while answering the request"
                                      : "the request is not valid HTTP/1.1, or it has more than " +
                                            FormatBytes(kMaxHttpHeaderBytes) +
                                            " of headers or 8 KiB on one line";
      response.set_content(HttpResponse::Error(response.status, message).parts.front(),
                           "application/json");
    }));
    set_post_routing_handler([this](const httplib::Request&, httplib::Response& response) {
      if (answered_ && !body_unread_) return;
      response.headers.erase("Keep-Alive");
      if (!response.has_header("Connection")) response.set_header("Connection", "close");
    });
  }

  void Serve() {
    SocketStream stream(socket_);
    for (bool closed = false; !closed && socket_.AwaitRequest();) {
      answered_ = false;
      caller_ = nullptr;
      socket_.LimitReads(kMaxHttpHeaderBytes, Clock::now() + kHttpStallTime);
      const bool written = process_request(stream, false, closed,
                                           [this](httplib::Request& request) { Prepare(request); });
      if (!socket_.Flush() || !written) return;
      // Where the next request starts is not known.
      if (!answered_ || body_unread_) return socket_.Close();
    }
  }

 private:
  // Runs between a request's headers and its body.
  void Prepare(httplib::Request& request) {
    path_ = request.target.substr(0, request.target.find('?'));
    limit_ = routes_.body_limit(path_);
    const bool chunked = request.has_header("Transfer-Encoding");
    length_ = request.has_header("Content-Length")
                  ? ParseNumber<uint64_t>(request.get_header_value("Content-Length"))
                  : 0;
    body_unread_ = chunked || length_ != 0;
    refusal_ = Admit(request);
    if (!refusal_) refusal_ = Check(request);
    // With room for the framing of chunks.
    socket_.LimitReads(2 * limit_, kNever);

    // Every request takes the one route, and no body is a form, whatever curl calls it.
    request.path = "/";
    request.headers.erase("Content-Type");
    request.ranges.clear();
    if (refusal_) request.headers.erase("Expect");
  }

  std::optional<HttpResponse> Admit(const httplib::Request& request) {
    Evidence evidence;
    if (const auto found = request.headers.find("Authorization"); found != request.headers.end()) {
      evidence.authorization = found->second;
    } else {
      evidence.names = socket_.PeerNames();
    }
    const absl::StatusOr<const Caller*> caller = routes_.admit(path_, evidence);
    caller_ = caller.value_or(nullptr);
    if (caller.ok()) return std::nullopt;
    const std::string message(caller.status().message());
    if (absl::IsPermissionDenied(caller.status())) return HttpResponse::Error(403, message);
    HttpResponse refusal = HttpResponse::Error(401, message);
    refusal.headers.emplace_back("WWW-Authenticate", "Bearer");
    return refusal;
  }

  std::optional<HttpResponse> Check(const httplib::Request& request) const {
    if (request.method != "GET" && request.method != "HEAD" && request.has_header("Origin")) {
      return HttpResponse::Error(403,
                                 "the request has an Origin header, so it comes from a web page, "
                                 "and pages may not use this server");
    }
    if (!length_ || request.get_header_value_count("Content-Length") +
                            request.get_header_value_count("Transfer-Encoding") >
                        1) {
      return HttpResponse::Error(
          400,
          "a request may have one Content-Length, which is a number, or one Transfer-Encoding");
    }
    if (const std::string framing = request.get_header_value("Transfer-Encoding");
        request.has_header("Transfer-Encoding") && !absl::EqualsIgnoreCase(framing, "chunked")) {
      return HttpResponse::Error(501,
                                 "Transfer-Encoding is " + Quote(framing) + ", expected chunked");
    }
    if (const std::string coding = request.get_header_value("Content-Encoding");
        !coding.empty() && coding != "identity" && coding != "gzip" && coding != "deflate") {
      return HttpResponse::Error(
          415, "Content-Encoding is " + Quote(coding) + ", expected gzip or deflate");
    }
    if (*length_ > limit_) return TooLarge(std::to_string(*length_) + " bytes");
    return std::nullopt;
  }

  HttpResponse TooLarge(const std::string& size) const {
    return HttpResponse::Error(413, "the body has " + size + "; the limit for " + Quote(path_) +
                                        " is " + FormatBytes(limit_));
  }

  HttpResponse ReadAndAnswer(const httplib::Request& request,
                             const httplib::ContentReader& reader) {
    ByteBudget::Share share(bodies_);
    std::string body;
    body.reserve(*length_);
    std::optional<HttpResponse> refusal;
    const bool read = reader([&](const char* bytes, size_t size) {
      if (size > limit_ - body.size()) {
        refusal =
            TooLarge("at least " + std::to_string(body.size() + size) + " bytes once decoded");
      } else if (!share.Grow(size)) {
        refusal = HttpResponse::Error(
            503, "the bodies of the requests in flight have reached the limit of " +
                     FormatBytes(kMaxHttpBodyBytes));
      } else {
        body.append(bytes, size);
      }
      return !refusal;
    });
    if (refusal) return *std::move(refusal);
    if (!read) {
      return HttpResponse::Error(
          400, "the body is cut short, or is not in its Content-Encoding or Transfer-Encoding");
    }
    body_unread_ = false;
    return Answer(request, body);
  }

  HttpResponse Answer(const httplib::Request& request, std::string_view body) {
    HttpRequest plain = {
        .method = request.method, .path = path_, .body = body, .abandoned = [this] {
          return socket_.Abandoned();
        }};
    plain.caller = caller_;
    if (plain.method == "HEAD") plain.method = "GET";
    if (request.has_header(kJsonLengthHeader)) {
      plain.json_length = request.get_header_value(kJsonLengthHeader);
    }
    return routes_.answer(plain);
  }

  // Through a provider, so that the library neither joins the parts nor compresses them.
  void Send(HttpResponse answer, httplib::Response& response) {
    answered_ = true;
    response.status = answer.status;
    for (const auto& [name, value] : answer.headers) response.set_header(name, value);
    size_t size = 0;
    for (const std::string& part : answer.parts) size += part.size();
    if (size == 0) return;
    response.set_content_provider(
        size, answer.content_type,
        [parts = std::make_shared<std::vector<std::string>>(std::move(answer.parts)),
         held = std::move(answer.held)](size_t /*offset*/, size_t /*length*/,
                                        httplib::DataSink& sink) {
          return std::ranges::all_of(*parts, [&sink](const std::string& part) {
            return part.empty() || sink.write(part.data(), part.size());
          });
        });
  }

  HttpSocket& socket_;
  const HttpRoutes& routes_;
  ByteBudget& bodies_;

  // Of the request in hand.
  std::string path_;
  const Caller* caller_ = nullptr;
  uint64_t limit_ = 0;
  // Nothing if its Content-Length is not a number.
  std::optional<uint64_t> length_;
  std::optional<HttpResponse> refusal_;
  bool body_unread_ = false;
  bool answered_ = false;
};

}  // namespace

void ServeHttp(HttpSocket& socket, const HttpRoutes& routes, ByteBudget& bodies) {
  if (!socket.StartTls()) return;
  Connection(socket, routes, bodies).Serve();
  socket.FinishTls();
}

}  // namespace shunter::api::kserve
