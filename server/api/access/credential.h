#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace shunter::api {

// None implies another.
struct Roles {
  bool invoke = false;
  bool load = false;
  bool admin = false;
};

// One way to prove that a client is some tenant.
struct Credential {
  enum class Kind { kToken, kCertificate, kUser, kGroup };
  using Digest = std::array<unsigned char, 32>;

  bool SameProofAs(const Credential& other) const {
    return kind == other.kind && token == other.token && name == other.name && id == other.id;
  }

  std::string tenant;
  Roles roles;
  Kind kind = Kind::kToken;
  // Each is for its own kind. The token itself is not kept.
  Digest token = {};
  std::string name;
  uint32_t id = 0;
};

Credential::Digest DigestOf(std::string_view token);

// Whether it is fit to be configured as a token. The error does not quote it.
absl::Status CheckToken(std::string_view token);

}  // namespace shunter::api
