#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/api/access/credential.h"

namespace grpc {
class ServerContextBase;
}
namespace shunter::control {
class Daemon;
}

namespace shunter::api {

namespace kserve {
class Endpoint;
}

// What a call asks of its caller.
enum class Need { kNothing, kAnyRole, kInvoke, kLoad, kAdmin };

// Who has made a call, and all that the call can reach.
struct Caller {
  std::string name;
  Roles roles;
  // Its trust domain, and its number there.
  control::Daemon* daemon = nullptr;
  uint32_t tenant = 0;
  kserve::Endpoint* endpoint = nullptr;
};

// What a call has shown. The first that is present decides, even if it is wrong.
struct Evidence {
  // The value of the authorization header.
  std::optional<std::string_view> authorization;
  // The names in a certificate that has been verified.
  std::vector<std::string> names;
  // The fd of a connection that has been through AdoptPeer.
  std::optional<int> peer;
};

// Decides who each call is from, and whether it may go on. The services have no other way to a
// daemon, so a call that does not ask can do nothing. Thread-safe.
class Gate {
 public:
  struct Entry {
    Credential credential;
    Caller caller;
  };

  // With no entries, everybody is `anybody`, with every role.
  Gate(Caller anybody, std::vector<Entry> entries);

  bool open() const { return entries_.empty(); }
  // For the Unix sockets. Where credentials decide, any user may connect.
  mode_t socket_mode() const { return open() ? 0660 : 0666; }
  // Whose daemon counts the calls that are refused.
  const Caller& anybody() const { return anybody_; }

  // UNAUTHENTICATED or PERMISSION_DENIED. `what` names the call for the latter.
  absl::StatusOr<const Caller*> Admit(const Evidence& evidence, Need need,
                                      std::string_view what) const;
  absl::StatusOr<const Caller*> Admit(const grpc::ServerContextBase& call, Need need,
                                      std::string_view what) const;

  // Finds who is at the other end of a Unix socket, and gives the fd to hand to gRPC.
  //
  // gRPC tells a call only that fd's number, and the call may be looked at after its connection has
  // closed. So the number itself says who it is, always: the even ones are for users with no
  // credential, and the odd ones are dealt out in turn to `peers_`.
  absl::StatusOr<UniqueFd> AdoptPeer(UniqueFd socket) const;

 private:
  absl::StatusOr<const Caller*> Identify(const Evidence& evidence) const;
  absl::StatusOr<const Caller*> FindBearer(std::string_view authorization) const;
  absl::StatusOr<const Caller*> FindNamed(const std::vector<std::string>& names) const;
  const Caller* FindById(Credential::Kind kind, uint32_t id) const;
  // The one of `peers_` that has the same rights, or else null.
  const Caller* FindPeerLike(const Caller& caller) const;
  // Null for a user that no credential matches.
  const Caller* OwnerOf(int fd) const;

  Caller anybody_;
  const std::vector<Entry> entries_;
  // One for each tenant and set of roles that a uid or gid can have.
  std::vector<const Caller*> peers_;
};

}  // namespace shunter::api
