#include "clients/cpp/credentials.h"

#include <arpa/inet.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/client_interceptor.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "base/file.h"
#include "base/status.h"

namespace shunter::client::internal {
namespace {

// gRPC's own call credentials insist on TLS, even over a Unix socket.
class Bearer final : public grpc::experimental::ClientInterceptorFactoryInterface {
 public:
  explicit Bearer(const std::string& token) : header_("Bearer " + token) {}

  grpc::experimental::Interceptor* CreateClientInterceptor(
      grpc::experimental::ClientRpcInfo* /*call*/) override {
    return std::make_unique<Adder>(header_).release();
  }

 private:
  class Adder final : public grpc::experimental::Interceptor {
   public:
    explicit Adder(const std::string& header) : header_(header) {}

    void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(
              grpc::experimental::InterceptionHookPoints::PRE_SEND_INITIAL_METADATA)) {
        batch->GetSendInitialMetadata()->emplace("authorization", header_);
      }
      batch->Proceed();
    }

   private:
    const std::string& header_;
  };

  const std::string header_;
};

std::string OrVariable(const std::string& given, const char* name) {
  const char* value = std::getenv(name);
  return given.empty() && value != nullptr ? value : given;
}

bool NamesLoopback(const std::string& address) {
  const std::string host = address.substr(0, address.rfind(':'));
  in_addr number = {};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &number) == 1 &&
          ntohl(number.s_addr) >> 24 == IN_LOOPBACKNET);
}

absl::StatusOr<std::string> ReadPem(const char* what, const std::string& path, const char* mark) {
  constexpr uint64_t kLargest = 4 << 20;
  absl::StatusOr<std::string> text = ReadFile(path, kLargest);
  if (!text.ok()) return WithContext(text.status(), what);
  if (text->find(mark) != std::string::npos && text->find("ENCRYPTED") == std::string::npos) {
    return text;
  }
  return absl::InvalidArgumentError(Quote(path) + " does not hold " + what +
                                    " in PEM, with no passphrase");
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ReadTls(const std::string& ca,
                                                                  const Credentials& given) {
  const std::string certificate = OrVariable(given.certificate, "SHUNTER_CERTIFICATE");
  const std::string key = OrVariable(given.key, "SHUNTER_KEY");
  if (certificate.empty() != key.empty() || (ca.empty() && !key.empty())) {
    return absl::InvalidArgumentError("mutual TLS needs all of a CA, a certificate and its key");
  }
  if (ca.empty()) return grpc::InsecureChannelCredentials();
  grpc::SslCredentialsOptions options;
  ASSIGN_OR_RETURN(options.pem_root_certs, ReadPem("the CA", ca, "CERTIFICATE-----"));
  if (!key.empty()) {
    ASSIGN_OR_RETURN(options.pem_cert_chain,
                     ReadPem("the certificate", certificate, "CERTIFICATE-----"));
    ASSIGN_OR_RETURN(options.pem_private_key, ReadPem("the key", key, "PRIVATE KEY-----"));
  }
  return grpc::SslCredentials(options);
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> CreateChannel(
    const std::string& address, const std::string& target, const grpc::ChannelArguments& arguments,
    const Credentials& given) {
  const bool unix_socket = address.starts_with("unix:");
  const std::string ca = OrVariable(given.ca, "SHUNTER_CA");
  std::shared_ptr<grpc::ChannelCredentials> transport = grpc::InsecureChannelCredentials();
  if (!unix_socket) {
    ASSIGN_OR_RETURN(transport, ReadTls(ca, given));
  }
  std::string token = OrVariable(given.token, "SHUNTER_TOKEN");
  absl::StripAsciiWhitespace(&token);
  if (token.empty()) return grpc::CreateCustomChannel(target, transport, arguments);

  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError("the token must be printable ASCII, with no spaces");
  }
  if (ca.empty() && !unix_socket && !NamesLoopback(address)) {
    return absl::InvalidArgumentError("the token would travel to " + Quote(address) +
                                      " unencrypted; give the daemon's CA too, to use TLS");
  }
  std::vector<std::unique_ptr<grpc::experimental::ClientInterceptorFactoryInterface>> bearer;
  bearer.push_back(std::make_unique<Bearer>(token));
  return grpc::experimental::CreateCustomChannelWithInterceptors(target, transport, arguments,
                                                                 std::move(bearer));
}

}  // namespace shunter::client::internal
