#include "server/api/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "base/status.h"

namespace shunter::api {
namespace {

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Resolved> Resolve(const Address& address) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &first);
  if (error == 0) return Resolved(first, freeaddrinfo);
  return absl::InvalidArgumentError("cannot resolve " + Quote(address.ToString()) + ": " +
                                    gai_strerror(error));
}

bool IsLoopback(const addrinfo& address) {
  if (address.ai_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(address.ai_addr)->sin6_addr);
  }
  const auto* internet = reinterpret_cast<const sockaddr_in*>(address.ai_addr);
  return ntohl(internet->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

// gRPC does not say why it cannot listen, so the reason is found first.
int TryBind(const addrinfo& address) {
  const UniqueFd probe(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int yes = 1;
  const bool bound = probe.valid() &&
                     setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) == 0 &&
                     bind(probe.get(), address.ai_addr, address.ai_addrlen) == 0;
  return bound ? 0 : errno;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(const std::string& text) {
  Address address;
  const size_t colon = text.rfind(':');
  if (colon == 0 || colon == std::string::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > UINT16_MAX) {
    return absl::InvalidArgumentError(Quote(text) + " is not HOST:PORT, with a port up to 65535");
  }
  address.host = text.substr(0, colon);
  if (address.host.starts_with('[') && address.host.ends_with(']')) {
    address.host = address.host.substr(1, address.host.size() - 2);
  }
  ASSIGN_OR_RETURN(const Resolved found, Resolve(address));
  address.loopback = true;
  for (const addrinfo* next = found.get(); next != nullptr; next = next->ai_next) {
    address.loopback = address.loopback && IsLoopback(*next);
  }
  return address;
}

absl::Status Address::CheckFree() const {
  ASSIGN_OR_RETURN(const Resolved found, Resolve(*this));
  bool usable = false;
  int error = 0;
  // A name may have an address that this machine lacks, as localhost has with IPv6 off.
  for (const addrinfo* next = found.get(); next != nullptr && error != EADDRINUSE;
       next = next->ai_next) {
    error = TryBind(*next);
    usable = usable || error == 0;
  }
  if (usable && error != EADDRINUSE) return absl::OkStatus();
  return SystemError("cannot listen on " + Quote(ToString()), error);
}

std::string Address::ToString() const {
  const bool bracketed = host.find(':') != std::string::npos;
  return absl::StrCat(bracketed ? "[" + host + "]" : host, ":", port);
}

absl::Status CheckSocketLength(const std::filesystem::path& path) {
  // The local socket is beside it.
  constexpr size_t kLongest = sizeof(sockaddr_un::sun_path) - sizeof(".local");
  if (path.native().size() <= kLongest) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("cannot listen on ", Quote(path.native()),
                                                 ": a socket's path is at most ", kLongest,
                                                 " bytes"));
}

absl::Status CheckSocketPath(const std::filesystem::path& path) {
  const std::string subject = "cannot listen on " + Quote(path.native());
  sockaddr_un address = {.sun_family = AF_UNIX};
  RETURN_IF_ERROR(CheckSocketLength(path));
  if (access(path.parent_path().c_str(), W_OK) != 0) return SystemError(subject, errno);
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return absl::OkStatus();
  if (!std::filesystem::is_socket(path, ignored)) {
    return absl::FailedPreconditionError(subject + ": it exists and is not a socket");
  }
  path.native().copy(address.sun_path, sizeof(address.sun_path));
  const UniqueFd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (connect(probe.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0 &&
      errno == ECONNREFUSED) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(subject + ": another process is listening there");
}

}  // namespace shunter::api
