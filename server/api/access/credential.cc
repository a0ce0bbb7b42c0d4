#include "server/api/access/credential.h"

#include <openssl/sha.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace shunter::api {
namespace {

constexpr size_t kShortestToken = 16;
constexpr size_t kLongestToken = 4096;

}  // namespace

Credential::Digest DigestOf(std::string_view token) {
  Credential::Digest digest = {};
  // Going on would make all tokens equal.
  if (SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data()) ==
      nullptr) {
    std::abort();
  }
  return digest;
}

absl::Status CheckToken(std::string_view token) {
  if (token.size() < kShortestToken || token.size() > kLongestToken) {
    return absl::InvalidArgumentError(
        absl::StrCat("the token has ", token.size(), " bytes, expected ", kShortestToken, " to ",
                     kLongestToken, "; `openssl rand -hex 32` makes one"));
  }
  const auto allowed = [](char one) {
    return absl::ascii_isalnum(one) || std::string_view("-._~+/=").find(one) != std::string::npos;
  };
  if (std::ranges::all_of(token, allowed)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "the token must be one line of ASCII letters, digits and -._~+/=, with no byte order mark");
}

}  // namespace shunter::api
