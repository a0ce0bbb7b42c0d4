#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>

#include <cerrno>

#include "server/api/access/tls.h"

namespace shunter::api {
namespace {

void AddName(const ASN1_STRING* name, std::vector<std::string>& names) {
  unsigned char* text = nullptr;
  const int size = ASN1_STRING_to_UTF8(&text, name);
  if (size >= 0) names.emplace_back(reinterpret_cast<const char*>(text), size);
  OPENSSL_free(text);
}

}  // namespace

std::unique_ptr<TlsStream> TlsStream::Accept(TlsFiles& files, int socket) {
  SSL* ssl = SSL_new(files.Current()->context.get());
  if (ssl == nullptr) return nullptr;
  auto stream = std::make_unique<TlsStream>(ssl);
  if (SSL_set_fd(ssl, socket) != 1) return nullptr;
  SSL_set_accept_state(ssl);
  return stream;
}

TlsStream::TlsStream(SSL* ssl) : ssl_(ssl, SSL_free) {}

ssize_t TlsStream::Read(std::span<char> bytes, int16_t& wanted) {
  if (failed_) return 0;
  ERR_clear_error();
  size_t count = 0;
  const int result = SSL_read_ex(ssl_.get(), bytes.data(), bytes.size(), &count);
  return Conclude(result, count, wanted);
}

ssize_t TlsStream::Write(std::string_view bytes, int16_t& wanted) {
  ERR_clear_error();
  size_t count = 0;
  const int result = SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &count);
  return Conclude(result, count, wanted);
}

ssize_t TlsStream::Conclude(int result, size_t count, int16_t& wanted) {
  const int error = SSL_get_error(ssl_.get(), result);
  if (error == SSL_ERROR_NONE) return static_cast<ssize_t>(count);
  const bool again = error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE;
  failed_ = failed_ || (!again && error != SSL_ERROR_ZERO_RETURN);
  wanted = error == SSL_ERROR_WANT_WRITE ? POLLOUT : POLLIN;
  errno = again ? EAGAIN : EPROTO;
  return -1;
}

void TlsStream::Finish() {
  if (!failed_ && SSL_is_init_finished(ssl_.get()) == 1) SSL_shutdown(ssl_.get());
}

std::vector<std::string> TlsStream::PeerNames() const {
  std::vector<std::string> names;
  const X509* certificate = SSL_get0_peer_certificate(ssl_.get());
  if (certificate == nullptr || SSL_get_verify_result(ssl_.get()) != X509_V_OK) return names;
  const std::unique_ptr<GENERAL_NAMES, decltype(&GENERAL_NAMES_free)> listed(
      static_cast<GENERAL_NAMES*>(
          X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)),
      GENERAL_NAMES_free);
  for (int index = 0; index < sk_GENERAL_NAME_num(listed.get()); ++index) {
    int type = 0;
    const void* name = GENERAL_NAME_get0_value(sk_GENERAL_NAME_value(listed.get(), index), &type);
    if (type == GEN_DNS || type == GEN_URI) AddName(static_cast<const ASN1_STRING*>(name), names);
  }
  const X509_NAME* subject = X509_get_subject_name(certificate);
  if (const int at = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
      names.empty() && at >= 0) {
    AddName(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, at)), names);
  }
  return names;
}

}  // namespace shunter::api
