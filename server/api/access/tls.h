// The daemon's side of TLS.
#pragma once

#include <openssl/types.h>
#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace grpc {
class ServerCredentials;
}

namespace shunter::api {

// The certificate, its key and the authority for clients, kept in step with their files.
// Thread-safe.
class TlsFiles {
 public:
  struct File {
    std::filesystem::path path;
    // The setting that names it, for errors.
    std::string setting;
  };
  struct Paths {
    File certificate;
    File key;
    // With no path, clients are not asked for certificates.
    File client_ca;
  };
  // In PEM.
  struct Texts {
    bool operator==(const Texts&) const = default;

    std::string certificate;
    std::string key;
    std::string client_ca;
  };
  struct Loaded {
    Texts texts;
    std::shared_ptr<SSL_CTX> context;
  };

  static absl::StatusOr<std::unique_ptr<TlsFiles>> Open(Paths paths);
  explicit TlsFiles(Paths paths) : paths_(std::move(paths)) {}

  // For a new connection. It reads the files, which costs far less than the handshake. If they have
  // gone bad, it logs that once and gives the last good ones.
  std::shared_ptr<const Loaded> Current();

  // They must not outlive this.
  std::shared_ptr<grpc::ServerCredentials> ForGrpc();

 private:
  absl::Status Reload();

  const Paths paths_;
  std::mutex mutex_;
  std::shared_ptr<const Loaded> loaded_;
  absl::Status last_failure_;
};

// TLS over one accepted socket that does not block. The handshake is part of the first read.
class TlsStream {
 public:
  // Null if there is no memory.
  static std::unique_ptr<TlsStream> Accept(TlsFiles& files, int socket);
  explicit TlsStream(SSL* ssl);

  // As recv(2) and send(2). After EAGAIN, `wanted` has the events to poll for.
  ssize_t Read(std::span<char> bytes, int16_t& wanted);
  ssize_t Write(std::string_view bytes, int16_t& wanted);
  // Tells the client that nothing more will come, if that needs no waiting.
  void Finish();

  // The DNS and URI names of the client's certificate, or its common name if it has none of those.
  std::vector<std::string> PeerNames() const;

 private:
  ssize_t Conclude(int result, size_t count, int16_t& wanted);

  const std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
  bool failed_ = false;
};

}  // namespace shunter::api
