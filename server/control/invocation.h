#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "server/control/call.h"
#include "server/control/session.h"
#include "server/control/state.h"
#include "server/module/entry_point.h"

namespace shunter::control {

// One Invoke: its tensors go through a block of staging memory as a submission with a queue of its
// own. One that is part of a sequence first waits for its turn. One that is not waits for a device
// that has no worker, and may be made again if its worker dies. Thread-safe.
class Invocation : public std::enable_shared_from_this<Invocation> {
 public:
  // Both messages stay valid until the outcome is known.
  Invocation(Services services, const v1::InvokeRequest& request, v1::InvokeResponse& response,
             uint32_t tenant = 0, Time deadline = kNever);
  Invocation(Services services, std::shared_ptr<StoredModule> module, Call call,
             v1::InvokeResponse& response)
      : services_(services),
        call_(std::move(call)),
        response_(response),
        module_(std::move(module)) {}

  // Starts it, and spins for a few microseconds if its module is a quick one, so it is not for a
  // worker's reading thread. Returns the outcome if it is known by then; if not, call Then.
  std::optional<absl::Status> Start();
  void Then(Done done);

  // Instead of all that: describes the outputs at their largest, without their data.
  absl::Status Resolve();

  // Has no effect once the device has the work.
  void Cancel();

  // Once it has succeeded.
  const internal::Execution& execution() const { return execution_; }

 private:
  // Checks the call against its entry point.
  absl::Status Match();
  absl::Status ChooseDevice();
  // Matches it, and lays the tensors out.
  absl::Status Plan();
  // Whether it can begin now. If not, it does when its turn comes.
  absl::StatusOr<bool> TakeState();
  // In invocation_retry.cc. Whether running it twice is the same as running it once.
  bool IsRepeatable() const;
  // Whether its failure came of a death that was not its doing.
  bool DeservesRetry();
  // Begins it once the chosen device has a worker.
  void AwaitWorker();
  void Retry();
  void Begin();
  void Stage();
  const v1::Parameter& DeclarationOf(uint32_t output) const;
  // The place in the signature of the output with this name, which is their count if there is none.
  uint32_t FindOutput(std::string_view name) const;
  absl::Status CheckData(const module::TensorLayout& layout, const Input& input) const;
  // Null unless the output at this place in the signature is written outside the block.
  const Place* PlaceOf(uint32_t output) const;
  absl::Status Send(const Staging::Lease& block);
  void Conclude(Staging::Lease block);
  // With no block, it leaves their data out.
  absl::Status ReadOutputs(const Staging::Block* block);
  // Those that have come back in the reply.
  absl::Status ReadReturned();
  // Does now what takes little time, and the rest on a thread where it holds nobody up.
  void RunCopy(uint64_t bytes, std::function<void()> copy);
  void Finish(const absl::Status& status);
  void ReleaseState(const absl::Status& status);

  const Services services_;
  Call call_;
  v1::InvokeResponse& response_;
  const Time started_ = Clock::now();
  // Why the request cannot be made into a call.
  absl::Status refusal_;
  Admission::Ticket ticket_;

  std::shared_ptr<StoredModule> module_;
  const module::EntryPoint* entry_point_ = nullptr;
  const Device* device_ = nullptr;
  Link link_;
  int retries_ = 0;
  ipc::LoadBoard::Claim claim_;
  module::CallLayout layout_;
  // Places in the signature: the outputs to return, in the call's order, and those to bind, rising.
  absl::InlinedVector<uint32_t, 8> wanted_, bound_;
  // In the block: the inputs, then the outputs.
  absl::InlinedVector<uint64_t, 8> offsets_;
  uint64_t block_bytes_ = 0;
  uint64_t output_bytes_ = 0;
  // Those of the outputs that are states, and where they are during its turn.
  std::vector<const module::TensorLayout*> states_;
  std::shared_ptr<State> state_;
  internal::Execution execution_;
  UniqueFd returned_;

  std::mutex mutex_;
  uint64_t sent_as_ = 0;
  bool cancelled_ = false;
  std::atomic<bool> finished_ = false;
  absl::Status outcome_;
  Done done_;
};

}  // namespace shunter::control
