#include "server/api/kserve/infer_stream.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <vector>

#include "server/api/kserve/infer_call.h"
#include "server/api/kserve/parameters.h"

namespace shunter::api::kserve {
namespace {

// gRPC reports a message that does not parse just as it does the end of the stream. Parsing clears
// the message first, so this id, left in it before the read, tells the two apart.
constexpr const char* kUnread = "unread";

// It ends only when it is not reading and holds no exchange. So whichever thread has claimed the
// read or the write, or has an exchange to answer, knows that the reactor is still there.
class InferStream final : public Reactor<InferStreamReactor> {
 public:
  InferStream(CallRecord call, Time deadline)
      : Reactor(call), endpoint_(*call.caller.endpoint), deadline_(deadline) {
    Advance(std::unique_lock(mutex_));
  }

 private:
  struct Exchange {
    inference::ModelInferRequest request;
    inference::ModelStreamInferResponse response;
    std::shared_ptr<InferCall> call;
    // The id of its sequence, if any. Such a call starts when the one before it has been answered,
    // since reading shared memory could otherwise let it overtake.
    std::string sequence;
    // Of the request, and once it is answered, of the response.
    uint64_t bytes = 0;
    bool answered = false;
  };

  void OnReadDone(bool ok) override {
    std::unique_ptr<Exchange> read = std::move(incoming_);
    const bool malformed = !ok && read->request.id() != kUnread;
    if (ok) Begin(std::move(read));
    std::unique_lock lock(mutex_);
    reading_ = false;
    if (!ok) {
      read_all_ = true;
      malformed_ = malformed;
    }
    Advance(std::move(lock));
  }

  void OnWriteDone(bool ok) override {
    if (!ok) Abandon();
    // Freed after the lock is released.
    std::unique_ptr<Exchange> written;
    std::unique_lock lock(mutex_);
    writing_ = false;
    written = TakeFirst();
    Advance(std::move(lock));
  }

  void OnCancel() override {
    Abandon();
    Advance(std::unique_lock(mutex_));
  }

  void Begin(std::unique_ptr<Exchange> owned) {
    Exchange& exchange = *owned;
    const auto call = std::make_shared<InferCall>(
        endpoint_, exchange.request, *exchange.response.mutable_infer_response(), deadline_);
    exchange.call = call;
    exchange.bytes = exchange.request.ByteSizeLong();
    if (const auto sequence = ReadSequence(exchange.request.parameters());
        sequence.ok() && *sequence) {
      exchange.sequence = (*sequence)->id;
    }
    {
      const std::lock_guard lock(mutex_);
      if (abandoned_) return;
      const bool held = FindUnanswered(exchange.sequence) != nullptr;
      bytes_ += exchange.bytes;
      exchanges_.push_back(std::move(owned));
      if (held) return;
    }
    Launch(exchange);
  }

  Exchange* FindUnanswered(const std::string& sequence) const {
    if (sequence.empty()) return nullptr;
    const auto found = std::ranges::find_if(exchanges_, [&](const auto& other) {
      return !other->answered && other->sequence == sequence;
    });
    return found == exchanges_.end() ? nullptr : found->get();
  }

  void Launch(Exchange& exchange) {
    const std::shared_ptr<InferCall> call = exchange.call;
    call->Start();
    call->Then([this, &exchange](const absl::Status& status) { Answer(exchange, status); });
  }

  void Answer(Exchange& exchange, const absl::Status& status) {
    inference::ModelInferResponse& response = *exchange.response.mutable_infer_response();
    if (!status.ok()) {
      response = {};
      response.set_id(exchange.request.id());
      // Clients take an empty message for success.
      exchange.response.set_error_message(
          status.message().empty() ? absl::StatusCodeToString(status.code())
                                   : Printable({status.message().data(), status.message().size()}));
    }
    (*response.mutable_parameters())["triton_final_response"].set_bool_param(true);
    inference::ModelInferRequest().Swap(&exchange.request);
    const uint64_t bytes = exchange.response.ByteSizeLong();

    std::unique_lock lock(mutex_);
    bytes_ = bytes_ - exchange.bytes + bytes;
    exchange.bytes = bytes;
    exchange.answered = true;
    if (Exchange* next = FindUnanswered(exchange.sequence)) {
      endpoint_.copiers().Post([this, next] { Launch(*next); });
    }
    Advance(std::move(lock));
  }

  // No more answers can reach the client.
  void Abandon() {
    std::vector<std::shared_ptr<InferCall>> calls;
    {
      const std::lock_guard lock(mutex_);
      abandoned_ = true;
      for (const auto& exchange : exchanges_) calls.push_back(exchange->call);
    }
    for (const auto& call : calls) call->Cancel();
  }

  std::unique_ptr<Exchange> TakeFirst() {
    std::unique_ptr<Exchange> first = std::move(exchanges_.front());
    exchanges_.pop_front();
    bytes_ -= first->bytes;
    return first;
  }

  // Starts whatever can start now. The reactor may be gone when this returns.
  void Advance(std::unique_lock<std::mutex> lock) {
    const auto sendable = [this] {
      return !writing_ && !exchanges_.empty() && exchanges_.front()->answered;
    };
    while (abandoned_ && sendable()) TakeFirst();

    const bool more = !read_all_ && !abandoned_;
    if (!more && !reading_ && exchanges_.empty()) {
      if (std::exchange(ended_, true)) return;
      const absl::Status outcome = Outcome();
      lock.unlock();
      return End(outcome);
    }

    const inference::ModelStreamInferResponse* write = nullptr;
    if (sendable()) {
      writing_ = true;
      write = &exchanges_.front()->response;
    }
    const bool read =
        more && !reading_ && exchanges_.size() < kMaxStreamRequests && bytes_ < kMaxStreamBytes;
    if (read) reading_ = true;
    lock.unlock();

    if (write != nullptr) StartWrite(write);
    if (read) {
      incoming_ = std::make_unique<Exchange>();
      incoming_->request.set_id(kUnread);
      StartRead(&incoming_->request);
    }
  }

  absl::Status Outcome() const {
    if (abandoned_) return absl::CancelledError("the stream was cancelled");
    if (!malformed_) return absl::OkStatus();
    return absl::InvalidArgumentError(
        "a message of the stream is not a valid inference.ModelInferRequest");
  }

  Endpoint& endpoint_;
  const Time deadline_;
  // Belongs to the thread that has set reading_.
  std::unique_ptr<Exchange> incoming_;

  std::mutex mutex_;
  // In the order read. The first stays until its write is done.
  std::deque<std::unique_ptr<Exchange>> exchanges_;
  uint64_t bytes_ = 0;
  bool reading_ = false;
  bool writing_ = false;
  bool read_all_ = false;
  bool malformed_ = false;
  bool abandoned_ = false;
  bool ended_ = false;
};

}  // namespace

InferStreamReactor* StartInferStream(CallRecord call, Time deadline) {
  return MakeReactor<InferStream>(call, deadline);
}

}  // namespace shunter::api::kserve
