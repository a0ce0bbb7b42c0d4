#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "base/clock.h"
#include "clients/cpp/local_socket.h"
#include "proto/ipc/load_board.h"

namespace shunter::client::internal {

// Spreads a local client's calls over the devices that hold their module. The daemon says now and
// then which those are, and its LoadBoard shows how busy they are. Thread-safe.
class Replicas {
 public:
  struct Choice {
    // Null if the module keeps to one device, which Resolve gives. Hold it until the call ends.
    ipc::LoadBoard::Claim claim;
    std::string device;
  };

  // `has_data` says whether an input of the call is in that device's memory.
  absl::Status Choose(LocalSocket& socket, const std::string& module,
                      absl::FunctionRef<bool(const std::string&)> has_data,
                      const Patience& patience, Choice& choice);
  void Forget();

 private:
  using List = google::protobuf::RepeatedPtrField<local::v1::Replica>;
  struct Known {
    std::shared_ptr<const List> list;
    Time asked;
    // Until it is asked for again, if they are all busy.
    Duration pause;
  };

  absl::StatusOr<std::shared_ptr<const List>> Find(LocalSocket& socket, const std::string& module,
                                                   const Patience& patience);
  bool AllBusy(const List& list) const;
  bool IsStale(const Known& known) const;

  // The daemon has no two devices of a kind.
  std::atomic<bool> never_spreads_ = false;
  std::mutex mutex_;
  // Set once, before any list that is not empty.
  std::unique_ptr<ipc::LoadBoard> board_;
  absl::flat_hash_map<std::string, Known> modules_;
};

}  // namespace shunter::client::internal
