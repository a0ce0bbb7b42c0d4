#include <grpc/grpc_security.h>
#include <grpcpp/security/server_credentials.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "base/file.h"
#include "base/log/log.h"
#include "base/status.h"
#include "server/api/access/tls.h"

namespace shunter::api {
namespace {

constexpr uint64_t kMaxPemBytes = 4 << 20;

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

std::unique_ptr<BIO, decltype(&BIO_free)> ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// Or OpenSSL would ask on the terminal.
int RefusePassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

absl::Status BadFile(const TlsFiles::File& file, std::string problem) {
  if (const char* reason = ERR_reason_error_string(ERR_peek_last_error())) {
    problem += std::string(" (") + reason + ")";
  }
  ERR_clear_error();
  return absl::InvalidArgumentError(file.setting + ": " + Quote(file.path.native()) + " " +
                                    problem);
}

absl::StatusOr<std::string> ReadPem(const TlsFiles::File& file) {
  if (file.path.empty()) return "";
  absl::StatusOr<std::string> text = ReadFile(file.path, kMaxPemBytes);
  if (!text.ok()) return WithContext(text.status(), file.setting);
  // gRPC takes it as a C string.
  if (text->find('\0') != std::string::npos) return BadFile(file, "is not PEM text");
  return text;
}

absl::StatusOr<std::vector<Certificate>> ParseCertificates(const TlsFiles::File& file,
                                                           const std::string& text) {
  const auto reader = ReaderOf(text);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, RefusePassphrase, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return BadFile(file, "has a damaged certificate");
  }
  ERR_clear_error();
  if (certificates.empty()) return BadFile(file, "has no certificate in PEM");
  return certificates;
}

absl::Status UseChain(SSL_CTX* context, const TlsFiles::File& file, const std::string& text) {
  ASSIGN_OR_RETURN(const std::vector<Certificate> chain, ParseCertificates(file, text));
  if (X509_cmp_current_time(X509_get0_notAfter(chain.front().get())) < 0) {
    return BadFile(file, "has expired");
  }
  bool used = SSL_CTX_use_certificate(context, chain.front().get()) == 1;
  for (const Certificate& issuer : std::span(chain).subspan(1)) {
    used = used && SSL_CTX_add1_chain_cert(context, issuer.get()) == 1;
  }
  return used ? absl::OkStatus() : BadFile(file, "cannot be used");
}

absl::Status UseKey(SSL_CTX* context, const TlsFiles::File& file, const std::string& text) {
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(ReaderOf(text).get(), nullptr, RefusePassphrase, nullptr),
      EVP_PKEY_free);
  if (!key) return BadFile(file, "has no private key in PEM that is free of a passphrase");
  if (SSL_CTX_use_PrivateKey(context, key.get()) == 1 && SSL_CTX_check_private_key(context) == 1) {
    return absl::OkStatus();
  }
  return BadFile(file, "is not the certificate's key");
}

// A client may show none, and then needs a token.
absl::Status TrustClients(SSL_CTX* context, const TlsFiles::File& file, const std::string& text) {
  ASSIGN_OR_RETURN(const std::vector<Certificate> authorities, ParseCertificates(file, text));
  for (const Certificate& authority : authorities) {
    if (X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()) != 1 ||
        SSL_CTX_add_client_CA(context, authority.get()) != 1) {
      return BadFile(file, "cannot be used");
    }
  }
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> MakeContext(const TlsFiles::Paths& paths,
                                                     const TlsFiles::Texts& texts) {
  ERR_clear_error();
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (!context) return absl::InternalError("OpenSSL cannot make a context");
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_cipher_list(context.get(), "ECDHE+AESGCM:ECDHE+CHACHA20");
  // With no resumption, each connection's certificate is verified afresh.
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_session_cache_mode(context.get(), SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(context.get(), 0);
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  RETURN_IF_ERROR(UseChain(context.get(), paths.certificate, texts.certificate));
  RETURN_IF_ERROR(UseKey(context.get(), paths.key, texts.key));
  if (!paths.client_ca.path.empty()) {
    RETURN_IF_ERROR(TrustClients(context.get(), paths.client_ca, texts.client_ca));
  }
  return context;
}

// gRPC's own file watcher drops a good certificate for a bad one. Its C interface can instead ask
// before each handshake.
class ReloadingCredentials final : public grpc::ServerCredentials {
 public:
  ReloadingCredentials(TlsFiles& files, bool mutual)
      : files_(files),
        core_(grpc_ssl_server_credentials_create_with_options(
                  grpc_ssl_server_credentials_create_options_using_config_fetcher(
                      mutual ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                             : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
                      Fetch, this)),
              grpc_server_credentials_release) {}

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), core_.get());
  }

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* data, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<ReloadingCredentials*>(data);
    const std::lock_guard lock(self.mutex_);
    const auto previous = std::exchange(self.given_, self.files_.Current());
    if (previous == self.given_) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const TlsFiles::Texts& texts = self.given_->texts;
    const grpc_ssl_pem_key_cert_pair pair = {texts.key.c_str(), texts.certificate.c_str()};
    // gRPC aborts if it has no authority, though it then asks clients for no certificate.
    const std::string& authorities = texts.client_ca.empty() ? texts.certificate : texts.client_ca;
    *config = grpc_ssl_server_certificate_config_create(authorities.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  TlsFiles& files_;
  std::mutex mutex_;
  std::shared_ptr<const TlsFiles::Loaded> given_;
  const std::unique_ptr<grpc_server_credentials, void (*)(grpc_server_credentials*)> core_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TlsFiles>> TlsFiles::Open(Paths paths) {
  auto files = std::make_unique<TlsFiles>(std::move(paths));
  RETURN_IF_ERROR(files->Reload());
  return files;
}

std::shared_ptr<const TlsFiles::Loaded> TlsFiles::Current() {
  const std::lock_guard lock(mutex_);
  const absl::Status status = Reload();
  if (std::exchange(last_failure_, status) != status && !status.ok()) {
    log::Error("keeping the TLS files that were last good: " + std::string(status.message()));
  }
  return loaded_;
}

absl::Status TlsFiles::Reload() {
  Texts texts;
  ASSIGN_OR_RETURN(texts.certificate, ReadPem(paths_.certificate));
  ASSIGN_OR_RETURN(texts.key, ReadPem(paths_.key));
  ASSIGN_OR_RETURN(texts.client_ca, ReadPem(paths_.client_ca));
  if (loaded_ && loaded_->texts == texts) return absl::OkStatus();
  ASSIGN_OR_RETURN(auto context, MakeContext(paths_, texts));
  if (loaded_) log::Info("reloaded the TLS files");
  loaded_ = std::make_shared<const Loaded>(Loaded{std::move(texts), std::move(context)});
  return absl::OkStatus();
}

std::shared_ptr<grpc::ServerCredentials> TlsFiles::ForGrpc() {
  return std::make_shared<ReloadingCredentials>(*this, !paths_.client_ca.path.empty());
}

}  // namespace shunter::api
