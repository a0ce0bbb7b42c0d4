#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/file.h"
#include "server/api/access/tls.h"

namespace shunter::api::kserve {

// One client's socket, buffered both ways, with bounds on how much is read and how long it may
// stall. One thread uses it; others may call only what says so.
class HttpSocket {
 public:
  // `socket` does not block. `files` is null for no TLS.
  HttpSocket(UniqueFd socket, TlsFiles* files) : socket_(std::move(socket)), files_(files) {}

  int fd() const { return socket_.get(); }

  // These two come first and last, and do nothing without TLS.
  bool StartTls();
  void FinishTls();
  // As in Evidence.
  std::vector<std::string> PeerNames() const;

  // Waits, as an idle connection, for the first byte of a request. False if none will come.
  bool AwaitRequest();
  // Reads fail once they have taken `bytes` more, or would wait beyond `deadline`.
  void LimitReads(uint64_t bytes, Time deadline);
  // As recv(2).
  ssize_t Read(char* bytes, size_t size);
  // Small writes are held until Flush, or until a read has to wait.
  bool Write(std::string_view bytes);
  bool Flush();
  // Whether the client has closed its side, or StopReading has been called.
  bool Abandoned() const;
  // Ends the connection. It first drops what the client is still sending, for a short time, since
  // closing with bytes unread would reset the connection and could lose the response.
  void Close();

  // Any thread. kNever unless it is waiting for a request.
  Time idle_since() const { return idle_since_; }
  // Any thread. Ends the connection if it is waiting for a request, and says whether it did.
  bool EndIfIdle();
  // Any thread. After the first, a response can still be sent.
  void StopReading();
  void StopWriting();

 private:
  bool Wait(int16_t events, Time deadline) const;
  bool Fill(Time deadline);
  bool Send(std::string_view bytes);

  const UniqueFd socket_;
  TlsFiles* const files_;
  std::unique_ptr<TlsStream> tls_;
  std::atomic<Time> idle_since_ = kNever;
  std::array<char, 64 << 10> input_;
  std::string_view unread_;
  uint64_t allowance_ = 0;
  Time deadline_ = kNever;
  std::string output_;
  bool broken_ = false;
};

}  // namespace shunter::api::kserve
