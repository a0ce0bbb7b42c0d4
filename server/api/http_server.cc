#include "server/api/http_server.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/api/kserve/rest_routes.h"
#include "server/api/status/files.h"

namespace shunter::api {
namespace {

using kserve::HttpRequest;
using kserve::HttpResponse;

HttpResponse Liveness(Domains& /*domains*/, const Caller* /*caller*/) {
  return {200, "text/plain", {"ok\n"}};
}

HttpResponse Readiness(Domains& domains, const Caller* /*caller*/) {
  const bool ready = domains.ready();
  return {ready ? 200 : 503, "text/plain", {ready ? "ready\n" : "not ready\n"}};
}

HttpResponse AllMetrics(Domains& domains, const Caller* /*caller*/) {
  return {200, "text/plain; version=0.0.4; charset=utf-8", {domains.RenderMetrics()}};
}

// The page may load only its own files, and its script may make no markup out of text.
HttpResponse ForBrowser(const char* type, std::string body) {
  return {200,
          type,
          {std::move(body)},
          {{"Content-Security-Policy",
            "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
            "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
            "require-trusted-types-for 'script'"},
           {"X-Content-Type-Options", "nosniff"},
           {"Cache-Control", "no-store"}}};
}

HttpResponse StatusMarkup(Domains& /*domains*/, const Caller* /*caller*/) {
  return ForBrowser("text/html; charset=utf-8", status::Markup());
}

HttpResponse StatusStyle(Domains& /*domains*/, const Caller* /*caller*/) {
  return ForBrowser("text/css; charset=utf-8", status::Style());
}

HttpResponse StatusScript(Domains& /*domains*/, const Caller* /*caller*/) {
  return ForBrowser("text/javascript; charset=utf-8", status::Script());
}

HttpResponse StatusFigures(Domains& /*domains*/, const Caller* caller) {
  return ForBrowser("application/json", caller->daemon->overview().Read());
}

// A route about the whole server.
struct Page {
  std::string_view method;
  std::string_view path;
  Need need;
  HttpResponse (*answer)(Domains&, const Caller*);
};

constexpr auto kPages = std::to_array<Page>({
    {"GET", "/healthz", Need::kNothing, Liveness},
    {"GET", "/readyz", Need::kNothing, Readiness},
    {"GET", "/metrics", Need::kAdmin, AllMetrics},
    // A browser sends no token for a page. These three are the same for every daemon.
    {"GET", "/status", Need::kNothing, StatusMarkup},
    {"GET", "/status.css", Need::kNothing, StatusStyle},
    {"GET", "/status.js", Need::kNothing, StatusScript},
    {"GET", "/status.json", Need::kAdmin, StatusFigures},
});

kserve::HttpRoutes RoutesOf(Domains& domains) {
  const auto admit = [&domains](std::string_view path, const Evidence& evidence) {
    const auto* page = std::ranges::find(kPages, path, &Page::path);
    const Need need = page != kPages.end() ? page->need : kserve::RestNeed(path);
    return domains.gate().Admit(evidence, need, path);
  };
  const auto answer = [&domains](const HttpRequest& request) {
    const auto* page = std::ranges::find(kPages, request.path, &Page::path);
    if (page != kPages.end() && page->method == request.method) {
      return page->answer(domains, request.caller);
    }
    return kserve::AnswerRest(*request.caller->endpoint, request);
  };
  return {admit, kserve::RestBodyLimit, answer};
}

void Enable(int socket, int level, int option) {
  const int yes = 1;
  setsockopt(socket, level, option, &yes, sizeof(yes));
}

absl::StatusOr<UniqueFd> Listen(Address& address) {
  const std::string action = "cannot serve HTTP on " + address.ToString();
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found)) {
    return absl::UnavailableError(action + ": " + gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  int error = 0;
  for (const addrinfo* next = found; next != nullptr; next = next->ai_next) {
    UniqueFd listener(socket(next->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (listener.valid()) Enable(listener.get(), SOL_SOCKET, SO_REUSEADDR);
    // The port is in the same place for both families.
    sockaddr_in6 bound = {};
    socklen_t size = sizeof(bound);
    if (listener.valid() && bind(listener.get(), next->ai_addr, next->ai_addrlen) == 0 &&
        listen(listener.get(), SOMAXCONN) == 0 &&
        getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) == 0) {
      address.port = ntohs(bound.sin6_port);
      return listener;
    }
    error = errno;
  }
  return SystemError(action, error);
}

void TurnAway(int socket) {
  const std::string body =
      HttpResponse::Error(503, absl::StrCat("the limit of ", kserve::kMaxHttpConnections,
                                            " connections is reached, and all of them are busy"))
          .parts.front();
  const std::string response = absl::StrCat(
      "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\n"
      "Content-Type: application/json\r\nContent-Length: ",
      body.size(), "\r\n\r\n", body);
  send(socket, response.data(), response.size(), MSG_NOSIGNAL);
}

}  // namespace

HttpServer::HttpServer(Domains& domains, TlsFiles* tls) : routes_(RoutesOf(domains)), tls_(tls) {}

HttpServer::~HttpServer() {
  if (!acceptor_.joinable()) return;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  shutdown(listener_.get(), SHUT_RDWR);
  acceptor_.join();

  lock.lock();
  const auto all_ended = [this] { return open_.empty(); };
  for (Connection& connection : open_) connection.socket->StopReading();
  // Time for the answers already given to reach their clients.
  changed_.wait_for(lock, std::chrono::milliseconds(250), all_ended);
  for (Connection& connection : open_) connection.socket->StopWriting();
  changed_.wait(lock, all_ended);
  lock.unlock();
  for (Connection& connection : ended_) connection.thread.join();
}

absl::Status HttpServer::Start(Address& address) {
  ASSIGN_OR_RETURN(listener_, Listen(address));
  acceptor_ = std::thread([this] { Accept(); });
  return absl::OkStatus();
}

void HttpServer::Accept() {
  while (true) {
    UniqueFd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    if (socket.valid()) {
      Admit(std::move(socket));
    } else {
      // Most likely there are no fds left, and trying again at once would spin.
      changed_.wait_for(lock, std::chrono::milliseconds(10));
    }
  }
}

void HttpServer::Admit(UniqueFd socket) {
  if (open_.size() >= kserve::kMaxHttpConnections && !EndIdlest()) {
    if (tls_ == nullptr) TurnAway(socket.get());
    return;
  }
  Enable(socket.get(), IPPROTO_TCP, TCP_NODELAY);
  const auto connection = open_.emplace(open_.end());
  connection->socket = std::make_unique<kserve::HttpSocket>(std::move(socket), tls_);
  try {
    connection->thread = std::thread([this, connection] { Serve(connection); });
  } catch (const std::system_error& error) {
    log::Warning(std::string("cannot start a thread for an HTTP connection: ") + error.what());
    open_.erase(connection);
  }
}

bool HttpServer::EndIdlest() {
  while (true) {
    kserve::HttpSocket& idlest = *std::ranges::min_element(open_, {}, [](const Connection& each) {
                                    return each.socket->idle_since();
                                  })->socket;
    if (idlest.idle_since() == kNever) return false;
    if (idlest.EndIfIdle()) return true;
  }
}

void HttpServer::Serve(Connections::iterator connection) {
  kserve::ServeHttp(*connection->socket, routes_, bodies_);
  Connections earlier;
  {
    const std::lock_guard lock(mutex_);
    connection->socket.reset();
    earlier.swap(ended_);
    ended_.splice(ended_.end(), open_, connection);
    changed_.notify_all();
  }
  for (Connection& other : earlier) other.thread.join();
}

}  // namespace shunter::api
