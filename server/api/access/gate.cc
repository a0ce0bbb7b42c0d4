#include "server/api/access/gate.h"

#include <fcntl.h>
#include <grpc/grpc_security_constants.h>
#include <grpcpp/server_context.h>
#include <openssl/crypto.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/status.h"

namespace shunter::api {
namespace {

// Null if none is lacking.
const char* FindLackingRole(const Roles& roles, Need need) {
  if (need == Need::kInvoke && !roles.invoke) return "invoke";
  if (need == Need::kLoad && !roles.load) return "load";
  if (need == Need::kAdmin && !roles.admin) return "admin";
  return nullptr;
}

// As TlsStream::PeerNames.
std::vector<std::string> NamesIn(const grpc::AuthContext& context) {
  std::vector<std::string> names;
  const auto add = [&](const char* property) {
    for (const grpc::string_ref& name : context.FindPropertyValues(property)) {
      names.emplace_back(name.data(), name.size());
    }
  };
  add(GRPC_PEER_DNS_PROPERTY_NAME);
  add(GRPC_PEER_URI_PROPERTY_NAME);
  if (names.empty()) add(GRPC_X509_CN_PROPERTY_NAME);
  return names;
}

Evidence EvidenceOf(const grpc::ServerContextBase& call) {
  const auto& metadata = call.client_metadata();
  if (const auto found = metadata.find("authorization"); found != metadata.end()) {
    return {.authorization = std::string_view(found->second.data(), found->second.size())};
  }
  const std::string peer = call.peer();
  if (int fd = 0; peer.starts_with("fd:") && absl::SimpleAtoi(peer.substr(3), &fd)) {
    return {.peer = fd};
  }
  const std::shared_ptr<const grpc::AuthContext> context = call.auth_context();
  return context ? Evidence{.names = NamesIn(*context)} : Evidence();
}

}  // namespace

Gate::Gate(Caller anybody, std::vector<Entry> entries)
    : anybody_(std::move(anybody)), entries_(std::move(entries)) {
  anybody_.roles = {.invoke = open(), .load = open(), .admin = open()};
  for (const auto& [credential, caller] : entries_) {
    const bool by_id =
        credential.kind == Credential::Kind::kUser || credential.kind == Credential::Kind::kGroup;
    if (by_id && FindPeerLike(caller) == nullptr) peers_.push_back(&caller);
  }
}

absl::StatusOr<const Caller*> Gate::Admit(const Evidence& evidence, Need need,
                                          std::string_view what) const {
  if (open() || need == Need::kNothing) return &anybody_;
  ASSIGN_OR_RETURN(const Caller* caller, Identify(evidence));
  const char* lacking = FindLackingRole(caller->roles, need);
  if (lacking == nullptr) return caller;
  return absl::PermissionDeniedError(Quote(what) + " needs the role " + lacking +
                                     ", which this credential of tenant " + Quote(caller->name) +
                                     " lacks");
}

absl::StatusOr<const Caller*> Gate::Admit(const grpc::ServerContextBase& call, Need need,
                                          std::string_view what) const {
  if (open()) return &anybody_;
  return Admit(EvidenceOf(call), need, what);
}

absl::StatusOr<const Caller*> Gate::Identify(const Evidence& evidence) const {
  if (evidence.authorization) return FindBearer(*evidence.authorization);
  if (!evidence.names.empty()) return FindNamed(evidence.names);
  if (!evidence.peer) {
    return absl::UnauthenticatedError("this daemon needs a bearer token or a client certificate");
  }
  if (const Caller* owner = OwnerOf(*evidence.peer)) return owner;
  return absl::UnauthenticatedError(
      "the call has no bearer token, and no credential has this process's uid or gid");
}

absl::StatusOr<const Caller*> Gate::FindBearer(std::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view value(authorization.data(), authorization.size());
  if (!absl::StartsWithIgnoreCase(value, kScheme)) {
    return absl::UnauthenticatedError("the authorization header must be \"Bearer TOKEN\"");
  }
  const absl::string_view token = absl::StripAsciiWhitespace(value.substr(kScheme.size()));
  const Credential::Digest shown = DigestOf({token.data(), token.size()});
  const Caller* found = nullptr;
  for (const auto& [credential, caller] : entries_) {
    if (credential.kind == Credential::Kind::kToken &&
        CRYPTO_memcmp(credential.token.data(), shown.data(), shown.size()) == 0) {
      found = &caller;
    }
  }
  if (found != nullptr) return found;
  return absl::UnauthenticatedError("the bearer token is not one that this daemon knows");
}

absl::StatusOr<const Caller*> Gate::FindNamed(const std::vector<std::string>& names) const {
  for (const auto& [credential, caller] : entries_) {
    if (credential.kind == Credential::Kind::kCertificate &&
        std::ranges::find(names, credential.name) != names.end()) {
      return &caller;
    }
  }
  return absl::UnauthenticatedError("no credential has the client certificate's name, " +
                                    Quote(names.front()));
}

const Caller* Gate::FindById(Credential::Kind kind, uint32_t id) const {
  for (const auto& [credential, caller] : entries_) {
    if (credential.kind == kind && credential.id == id) return &caller;
  }
  return nullptr;
}

const Caller* Gate::FindPeerLike(const Caller& caller) const {
  const auto found = std::ranges::find_if(peers_, [&](const Caller* peer) {
    return peer->name == caller.name && peer->roles.invoke == caller.roles.invoke &&
           peer->roles.load == caller.roles.load && peer->roles.admin == caller.roles.admin;
  });
  return found == peers_.end() ? nullptr : *found;
}

const Caller* Gate::OwnerOf(int fd) const {
  if (peers_.empty() || fd % 2 != 1) return nullptr;
  return peers_[static_cast<size_t>(fd / 2) % peers_.size()];
}

absl::StatusOr<UniqueFd> Gate::AdoptPeer(UniqueFd socket) const {
  if (peers_.empty()) return socket;
  ucred peer = {};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return SystemError("cannot tell who has connected", errno);
  }
  const Caller* caller = FindById(Credential::Kind::kUser, peer.uid);
  if (caller == nullptr) caller = FindById(Credential::Kind::kGroup, peer.gid);
  if (caller != nullptr) caller = FindPeerLike(*caller);

  // Another thread may take the number that is wanted, and then the copy gets a higher one.
  while (OwnerOf(socket.get()) != caller) {
    int wanted = socket.get() + 1;
    while (OwnerOf(wanted) != caller || fcntl(wanted, F_GETFD) >= 0) ++wanted;
    const int higher = fcntl(socket.get(), F_DUPFD_CLOEXEC, wanted);
    if (higher < 0) {
      return absl::ResourceExhaustedError(
          "hanging up on uid " + std::to_string(peer.uid) +
          ", whose share of the daemon's file descriptors is in use (see ulimit -Hn)");
    }
    socket = UniqueFd(higher);
  }
  return socket;
}

}  // namespace shunter::api
