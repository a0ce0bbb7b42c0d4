// The Trace call: an empty message when recording has begun, and the JSON when it has ended.
#include <mutex>
#include <optional>

#include "server/api/reactors.h"

namespace shunter::api {
namespace {

// The call ends only after the tracer has had its last word, and with no write under way.
class TraceReactor : public Reactor<grpc::ServerWriteReactor<v1::TraceResponse>> {
 public:
  TraceReactor(CallRecord call, const v1::TraceRequest& request) : Reactor(call) {
    const auto ended = [this](absl::StatusOr<std::string> json) {
      Lock lock(mutex_);
      json_ = std::move(json);
      Proceed(lock);
    };
    Lock lock(mutex_);
    const absl::StatusOr<uint64_t> number = daemon().tracer().Start(
        request.milliseconds(), {[this] { StartWrite(&response_); }, ended});
    number_ = number.value_or(0);
    lock.unlock();
    if (!number.ok()) End(number.status());
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Under gRPC's default limit on what a client receives.
  static constexpr size_t kChunkBytes = 1 << 20;

  void OnWriteDone(bool ok) override {
    Lock lock(mutex_);
    writing_ = false;
    gone_ = !ok;
    Proceed(lock);
  }

  void OnCancel() override { daemon().tracer().Release(number_); }

  // Does what is next, after which the reactor may be gone.
  void Proceed(Lock& lock) {
    if (writing_ || !json_) return;
    const absl::Status status =
        gone_ ? absl::CancelledError("the client has gone") : json_->status();
    writing_ = status.ok() && sent_ < (*json_)->size();
    const bool write = writing_;
    lock.unlock();
    if (!write) {
      daemon().tracer().Release(number_);
      return End(status);
    }
    response_.set_data((*json_)->substr(std::exchange(sent_, sent_ + kChunkBytes), kChunkBytes));
    StartWrite(&response_);
  }

  v1::TraceResponse response_;
  uint64_t number_ = 0;

  std::mutex mutex_;
  // The first write is certain to come.
  bool writing_ = true;
  bool gone_ = false;
  std::optional<absl::StatusOr<std::string>> json_;
  size_t sent_ = 0;
};

}  // namespace

grpc::ServerWriteReactor<v1::TraceResponse>* Trace(CallRecord call,
                                                   const v1::TraceRequest& request) {
  return MakeReactor<TraceReactor>(call, request);
}

}  // namespace shunter::api
