#pragma once

#include <thread>

#include "clients/cpp/transport.h"
#include "proto/ipc/channel.h"

namespace shunter::client::internal {

// The transport through shared memory, to one worker.
//
// A thread that waits reads the completions itself: it spins, and then sleeps on the ring's
// doorbell, unless another thread already does. The transport's own thread listens only while there
// are callbacks or unsent steps. Otherwise it just tidies up now and then, so that the worker has
// nobody to wake.
class RingTransport final : public Transport {
 public:
  using SignalFailer = std::function<void(const ipc::Step::Points&, const absl::Status&)>;

  // A device that runs on this machine's cores gets them back sooner from a spinning waiter.
  RingTransport(ipc::Channel channel, bool device_needs_cores, SignalFailer fail_signals);

  // Ends it, after taking in what has already come. It must be called before it is destroyed.
  void Close(const absl::Status& cause);
  // Whether the daemon has closed it or it has ended.
  bool closed() const { return ended() || !channel_.closure().ok(); }
  bool Excuses(const Outcome& outcome) const override {
    return !channel_.closure().ok() && (outcome.id == 0 || outcome.id != channel_.culprit());
  }

 private:
  void Send(std::string_view record) override;
  void Stir() override;
  void Block(Lock& lock, const Outcome& outcome, Time deadline) override;
  void Poll() override;
  void FailSignals(const ipc::Step::Points& signals, const absl::Status& cause) override;

  void Spin(const Outcome& outcome, Time deadline);
  void Sleep(Lock& lock, Time deadline);
  void Drain(Lock& lock);
  void Tend();

  ipc::Channel channel_;
  const bool device_needs_cores_;
  const SignalFailer fail_signals_;
  std::string record_;
  // A thread is on the doorbell.
  bool sleeper_ = false;
  // For the transport's thread: something has been sent since it last looked, or it is waiting to
  // be told so.
  bool active_ = false;
  bool parked_ = false;
  std::condition_variable needed_;
  std::once_flag closing_;
  std::thread thread_;
};

}  // namespace shunter::client::internal
