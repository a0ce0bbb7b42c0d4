#include "server/control/worker.h"

#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status.h"
#include "proto/ipc/socket.h"
#include "proto/ipc/status_message.h"

namespace shunter::control {

Worker::Worker(std::string device, ipc::Channel channel, UniqueFd socket)
    : device_(std::move(device)), channel_(std::move(channel)), socket_(std::move(socket)) {}

absl::Status Worker::health() const {
  const std::lock_guard lock(mutex_);
  return closed_;
}

size_t Worker::unanswered() const {
  const std::lock_guard lock(mutex_);
  return callbacks_.size();
}

std::vector<uint64_t> Worker::ListLoading() const {
  const std::lock_guard lock(mutex_);
  std::vector<uint64_t> keys;
  keys.reserve(loading_.size());
  for (const auto& [id, key] : loading_) keys.push_back(key);
  return keys;
}

void Worker::Send(const internal::Request& request) {
  const std::string record = request.SerializeAsString();
  const std::lock_guard lock(mutex_);
  if (closed_.ok()) SendLocked(record);
}

absl::Status Worker::Call(const internal::Request& request, Done done, std::span<const int> fds,
                          Inspect inspect) {
  const std::string record = request.SerializeAsString();
  if (record.size() > ipc::kMaxRecordBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the request describes its work in ",
                                                   record.size(), " bytes; the limit is ",
                                                   ipc::kMaxRecordBytes));
  }
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(closed_);
  if (!fds.empty()) {
    // The worker takes them as they come, and never waits for the front.
    const absl::Status sent = ipc::SendFds(socket_.get(), fds, std::chrono::seconds(1));
    if (absl::IsUnavailable(sent)) {
      // It has died, and Close will say how.
      callbacks_[request.id()].first = std::move(done);
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(WithContext(sent, device_ + "'s worker"));
  }
  callbacks_[request.id()] = {std::move(done), std::move(inspect)};
  if (request.has_load_module()) loading_[request.id()] = request.load_module().key();
  SendLocked(record);
  return absl::OkStatus();
}

void Worker::Cancel(uint64_t id) {
  internal::Request request;
  request.set_cancel(id);
  Send(request);
}

void Worker::SendLocked(const std::string& record) {
  // The reading thread sends what did not fit.
  if (!channel_.Send(record)) channel_.Wake();
}

void Worker::Read(Done lost) {
  constexpr auto kRetrySending = std::chrono::microseconds(200);
  {
    const std::lock_guard lock(delivery_mutex_);
    lost_ = std::move(lost);
    if (lost_ && !last_words_.ok()) lost_(last_words_);
  }
  while (true) {
    {
      const std::lock_guard lock(delivery_mutex_);
      DeliverReplies();
    }
    std::unique_lock lock(mutex_);
    if (!closed_.ok()) return;
    const Time deadline = channel_.Flush() ? kNever : Clock::now() + kRetrySending;
    lock.unlock();
    channel_.Sleep(Time::min(), deadline);
  }
}

std::string Worker::DescribeLastCommand() {
  const std::lock_guard delivering(delivery_mutex_);
  DeliverReplies();
  return WhileRunning();
}

std::string Worker::WhileRunning() const {
  return running_.empty() ? "" : " while running " + Printable(running_);
}

bool Worker::HasLostDevice() {
  const std::lock_guard delivering(delivery_mutex_);
  DeliverReplies();
  return !last_words_.ok();
}

Flight Worker::culprit() const {
  const std::lock_guard lock(mutex_);
  return culprit_;
}

void Worker::Close(absl::Status cause, const Flight& culprit) {
  const std::lock_guard delivering(delivery_mutex_);
  DeliverReplies();
  lost_ = nullptr;
  std::unique_lock lock(mutex_);
  closed_ = std::move(cause);
  culprit_ = culprit;
  std::vector<std::pair<uint64_t, Done>> unanswered;
  // Kept until the lock is released, since what they hold may call this worker as it goes.
  auto callbacks = std::exchange(callbacks_, {});
  unanswered.reserve(callbacks.size());
  for (auto& [id, pair] : callbacks) unanswered.emplace_back(id, std::move(pair.first));
  lock.unlock();
  channel_.Wake();
  std::ranges::sort(unanswered, {}, &std::pair<uint64_t, Done>::first);
  for (const auto& [id, done] : unanswered) done(last_words_.ok() ? closed_ : last_words_);
}

void Worker::Watch(const std::function<void()>& send, const std::atomic<bool>& finished,
                   Duration patience) {
  // One watcher is enough: more would only take cores from the worker.
  if (watched_.exchange(true)) {
    send();
    return;
  }
  channel_.StartWatching();
  send();
  const Time deadline = Clock::now() + patience;
  while (!finished && Clock::now() < deadline) {
    std::unique_lock lock(delivery_mutex_, std::defer_lock);
    if (channel_.has_record() && lock.try_lock()) {
      DeliverReplies();
    } else {
      sched_yield();
    }
  }
  channel_.StopWatching();
  watched_ = false;
}

void Worker::DeliverReplies() {
  while (true) {
    const absl::StatusOr<bool> received = channel_.Receive(record_);
    if (received.ok() && !*received) return;
    internal::Reply reply;
    if (!received.ok() || !reply.ParseFromString(record_)) {
      // A kernel can write anywhere in its worker. Hanging up ends it, and it is then replaced.
      if (shutdown(socket_.get(), SHUT_RDWR) == 0 && !std::exchange(corrupt_, true)) {
        log::Error(device_ + "'s worker has corrupted its ring");
      }
      return;
    }
    Deliver(reply);
  }
}

void Worker::Deliver(internal::Reply& reply) {
  UniqueFd fd;
  absl::Status status = ipc::FromMessage(reply.status());
  if (reply.has_running()) {
    running_ = std::move(*reply.mutable_running());
    return;
  }
  if (reply.id() == 0) {
    last_words_ = {status.code(), absl::StrCat(status.message(), WhileRunning())};
    if (lost_ && !last_words_.ok()) lost_(last_words_);
  }
  if (reply.has_fd()) {
    absl::StatusOr<std::vector<UniqueFd>> fds = ipc::ReceiveFds(socket_.get(), 1);
    status.Update(fds.status());
    if (fds.ok()) fd = std::move(fds->front());
  }
  std::unique_lock lock(mutex_);
  const auto found = callbacks_.find(reply.id());
  if (found == callbacks_.end()) return;
  if (!loading_.empty()) loading_.erase(reply.id());
  const auto [done, inspect] = reply.has_report() ? std::pair(Done(), found->second.second)
                                                  : std::move(callbacks_.extract(found).mapped());
  lock.unlock();
  if (inspect) inspect(reply, std::move(fd));
  if (done) done(status);
}

}  // namespace shunter::control
