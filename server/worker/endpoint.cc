#include "server/worker/endpoint.h"

#include <sched.h>

#include <algorithm>

#include "base/status.h"
#include "proto/ipc/socket.h"
#include "proto/ipc/status_message.h"

namespace shunter::worker {
namespace {

using std::chrono::microseconds;

// Waking a sleeping thread costs tens of microseconds, so the loop spins while the front's requests
// follow each other this closely. Spinning through a whole gRPC round trip slows gRPC's threads by
// more.
constexpr Duration kSpinForFront = microseconds(40);
// A client that has just had a completion is likely to be back within this time.
constexpr Duration kSpinForClient = microseconds(100);
// A GPU wakes nobody. Work that has run longer than this is polled between naps, which then add
// little to it.
constexpr Duration kSpinOnDevice = microseconds(20'000);
constexpr Duration kNap = microseconds(200);
// A GPU's worker keeps its core for this long before it offers it to other threads. A CPU's worker
// always does, since the work itself needs the cores.
constexpr Duration kKeepCore = microseconds(30);
// How long a worker that has lost its device waits for its work to end. It is a
// count and not a deadline, since a driver can block for seconds over a fault.
constexpr int kMostNapsAfterLoss = 5000;
// Requests handled before the device is looked at again.
constexpr int kRequestsPerTurn = 64;

}  // namespace

Endpoint::Endpoint(hal::Device& device, ipc::Channel& front, int socket,
                   std::atomic<uint32_t>* load, Executor::Settings settings)
    : device_(device),
      front_(front),
      socket_(socket),
      executor_(device,
                {.reply = std::bind_front(&Endpoint::Reply, this),
                 .executed = std::bind_front(&Endpoint::ReplyToInvoke, this),
                 .take_fd = [socket]() -> absl::StatusOr<UniqueFd> {
                   ASSIGN_OR_RETURN(auto fds, ipc::ReceiveFds(socket, 1));
                   return std::move(fds[0]);
                 },
                 .wake = [&front] { front.Wake(); },
                 .relay = std::bind_front(&Endpoint::ReportTurn, this),
                 .reply_with_file = std::bind_front(&Endpoint::ReplyWithFile, this),
                 .running = std::bind_front(&Endpoint::SayRunning, this),
                 .load = load},
                std::move(settings)),
      semaphores_(device, executor_,
                  {std::bind_front(&Endpoint::Send, this), [&front] { front.Wake(); }}),
      doorbells_([&front] { front.Wake(); }) {}

absl::Status Endpoint::Run() {
  Time active = Clock::now();
  int naps = 0;
  while (true) {
    const Time now = Clock::now();
    ASSIGN_OR_RETURN(const bool worked, Turn(now));
    // Work that ended before the loss is answered first.
    if (absl::Status health = device_.health(); !health.ok()) {
      const bool owing = worked || executor_.device_busy() || held_completions_ > 0;
      if (!owing || ++naps > kMostNapsAfterLoss) {
        SayLastWords(health);
        return health;
      }
      front_.Flush();
      if (!worked) front_.Sleep(now, Clock::now() + kNap);
    } else if (worked) {
      active = now;
    } else {
      Rest(now, active);
    }
  }
}

absl::StatusOr<bool> Endpoint::Turn(Time now) {
  now_ = now;
  for (const uint64_t key : doorbells_.Take()) Touch(key);
  while (!alarms_.empty() && alarms_.begin()->first <= now) Touch(alarms_.begin()->second);

  // A step may follow from something that the front did, such as a signal or a release. So what the
  // front had sent by the time of the step is taken first.
  bool stepping = false;
  for (Attached* attached : busy_) {
    const ipc::Channel& channel = attached->client.channel();
    attached->end = attached->client.listening() ? channel.end() : channel.position();
    stepping = stepping || attached->end != channel.position();
  }
  const size_t seen = busy_.size();
  ASSIGN_OR_RETURN(bool worked, ReadFront(now, stepping));
  for (Attached* attached : std::span(busy_).first(stepping ? seen : 0)) {
    if (!attached->client.Read(attached->end, now)) continue;
    attached->last_active = now;
    worked = true;
  }

  worked = executor_.Step(now) || worked;
  worked = semaphores_.Step(now, front_.has_kept()) || worked;
  if (std::exchange(evictions_, executor_.evictions()) != evictions_) {
    for (auto& [key, attached] : clients_) attached.client.ForgetWork();
  }
  SendRepliesWithFds();
  FlushClients(now);
  return worked;
}

absl::StatusOr<bool> Endpoint::ReadFront(Time now, bool wholly) {
  const uint64_t end = front_.end();
  int count = 0;
  for (; front_.position() != end && (wholly || count < kRequestsPerTurn); ++count) {
    ASSIGN_OR_RETURN(const bool received, front_.Receive(record_));
    internal::Request request;
    if (!received || !request.ParseFromString(record_)) {
      return absl::DataLossError("a request is malformed");
    }
    if (request.has_keep_flight_record()) {
      ASSIGN_OR_RETURN(const std::vector<UniqueFd> fds, ipc::ReceiveFds(socket_, 1));
      RETURN_IF_ERROR(executor_.recorder().Keep(fds[0].get(), request.keep_flight_record(), now));
    } else {
      Handle(std::move(request), now);
    }
  }
  if (count > 0) streaming_ = now - std::exchange(last_request_, now) < kSpinForFront;
  return count > 0;
}

void Endpoint::Handle(internal::Request request, Time now) {
  const uint64_t id = request.id();
  switch (request.kind_case()) {
    case internal::Request::kAttachClient:
      if (const absl::Status status = Attach(id, request.attach_client()); !status.ok())
        Reply(id, status);
      break;
    case internal::Request::kDetachClient:
      if (Client* client = Touch(request.detach_client())) {
        client->Stop(absl::UnavailableError("the daemon has ended the session"));
      }
      break;
    case internal::Request::kRevoke:
      if (const auto found = clients_.find(request.revoke().client()); found != clients_.end()) {
        found->second.client.Revoke(request.revoke().handle());
      } else if (request.revoke().client() == 0) {
        // The buffer has become suspect, and each client may know it by another handle.
        for (auto& [key, attached] : clients_) attached.client.ForgetBuffers();
        executor_.FailReaders(request.revoke().handle());
      }
      break;
    case internal::Request::kForgetReferences:
      generation_ = std::max(generation_, request.forget_references());
      for (auto& [key, attached] : clients_) attached.client.ForgetModules();
      break;
    case internal::Request::kAnswer:
      if (Client* client = Touch(request.answer().client())) {
        client->Take(request.answer(), generation_);
      }
      break;
    case internal::Request::kTieSemaphore:
      if (const absl::Status status = TieSemaphore(id, request.tie_semaphore()); !status.ok()) {
        Reply(id, status);
      }
      break;
    case internal::Request::kUntieSemaphore:
      semaphores_.Untie(request.untie_semaphore());
      break;
    default:
      Client* const asker = Touch(request.submit().client());
      executor_.Handle(std::move(request), now, asker);
      if (asker != nullptr) asker->Adopt(id);
  }
}

absl::Status Endpoint::Attach(uint64_t key, const internal::AttachClient& terms) {
  ASSIGN_OR_RETURN(std::vector<UniqueFd> fds, ipc::ReceiveFds(socket_, 2));
  ASSIGN_OR_RETURN(ipc::Channel channel,
                   ipc::Channel::Open(fds[0].get(), ipc::Channel::Side::kWorker));
  RETURN_IF_ERROR(doorbells_.Add(key, fds[1].get()));
  const auto report = [this, key](internal::Report contents) {
    internal::Reply reply;
    reply.set_id(key);
    *reply.mutable_report() = std::move(contents);
    front_.Send(reply.SerializeAsString());
  };
  clients_.try_emplace(
      key, key,
      Client(executor_, key, terms, std::move(channel), held_completions_,
             {report, [this, key] { Touch(key); }, std::bind_front(&Endpoint::Withhold, this)}),
      std::move(fds[1]));
  Touch(key);
  return absl::OkStatus();
}

absl::Status Endpoint::TieSemaphore(uint64_t id, const internal::TieSemaphore& request) {
  if (!request.imported()) return semaphores_.Tie(id, request, {});
  ASSIGN_OR_RETURN(const std::vector<UniqueFd> fds, ipc::ReceiveFds(socket_, 1));
  return semaphores_.Tie(id, request, fds[0]);
}

Client* Endpoint::Touch(uint64_t key) {
  const auto found = clients_.find(key);
  if (found == clients_.end()) return nullptr;
  Attached& attached = found->second;
  attached.last_active = now_;
  if (!std::exchange(attached.busy, true)) {
    alarms_.erase({std::exchange(attached.alarm, kNever), key});
    attached.client.channel().SetAsleep(false);
    busy_.push_back(&attached);
  }
  return &attached.client;
}

void Endpoint::FlushClients(Time now) {
  std::erase_if(busy_, [&](Attached* attached) {
    const Time alarm = attached->client.Flush(now);
    if (!attached->client.done()) {
      return now - attached->last_active > kSpinForClient && Park(*attached, alarm);
    }
    Reply(attached->key, attached->client.cause());
    doorbells_.Remove(attached->eventfd.get());
    clients_.erase(uint64_t{attached->key});
    return true;
  });
}

bool Endpoint::Park(Attached& attached, Time alarm) {
  ipc::Channel& channel = attached.client.channel();
  channel.SetAsleep(true);
  if (attached.client.listening() && channel.end() != channel.position()) return false;
  attached.busy = false;
  attached.alarm = alarm;
  if (alarm != kNever) alarms_.emplace(alarm, attached.key);
  return true;
}

bool Endpoint::Withhold(const absl::Status& status) {
  if (status.ok()) return false;
  const absl::Status health = device_.health();
  if (health.code() == status.code()) loss_.Update(status);
  return !health.ok();
}

void Endpoint::SayLastWords(const absl::Status& health) {
  internal::Reply reply;
  ipc::ToMessage(loss_.ok() ? health : loss_, *reply.mutable_status());
  Send(std::move(reply), {});
}

void Endpoint::Reply(uint64_t id, const absl::Status& status, Buffer* buffer) {
  if (Withhold(status)) return;
  internal::Reply reply;
  reply.set_id(id);
  if (!status.ok()) ipc::ToMessage(status, *reply.mutable_status());
  if (buffer != nullptr) *reply.mutable_memory() = buffer->description;
  Send(std::move(reply), buffer != nullptr ? std::move(buffer->fd) : UniqueFd());
}

void Endpoint::ReplyToInvoke(uint64_t id, internal::Execution execution, UniqueFd outputs) {
  internal::Reply reply;
  reply.set_id(id);
  *reply.mutable_execution() = std::move(execution);
  Send(std::move(reply), std::move(outputs));
}

void Endpoint::ReplyWithFile(uint64_t id, UniqueFd file) {
  internal::Reply reply;
  reply.set_id(id);
  Send(std::move(reply), std::move(file));
}

void Endpoint::SayRunning(std::string commands) {
  internal::Reply reply;
  reply.set_running(std::move(commands));
  Send(std::move(reply), {});
}

void Endpoint::ReportTurn(uint64_t id) {
  internal::Reply reply;
  reply.set_id(id);
  reply.mutable_report();
  Send(std::move(reply), {});
}

void Endpoint::Send(internal::Reply reply, UniqueFd fd) {
  if (fd.valid()) {
    with_fds_.emplace_back(std::move(reply), std::move(fd));
  } else {
    front_.Send(reply.SerializeAsString());
  }
}

void Endpoint::SendRepliesWithFds() {
  for (; !with_fds_.empty(); with_fds_.pop_front()) {
    auto& [reply, fd] = with_fds_.front();
    const absl::Status sent = ipc::SendFds(socket_, std::array{fd.get()});
    if (absl::IsResourceExhausted(sent)) return;
    reply.set_has_fd(sent.ok());
    if (!sent.ok()) ipc::ToMessage(sent, *reply.mutable_status());
    front_.Send(reply.SerializeAsString());
  }
}

void Endpoint::Rest(Time now, Time active) {
  const bool wakes = device_.info().capabilities.wakes;
  const bool polling = executor_.device_busy() && !wakes;
  const bool flushed = front_.Flush() && with_fds_.empty() && !semaphores_.waiting();
  if (!busy_.empty() || (polling && now < active + kSpinOnDevice)) {
    if (!wakes && now < active + kKeepCore) {
      Pause();
    } else {
      sched_yield();
    }
    return;
  }
  Time deadline = executor_.next_deadline();
  if (!alarms_.empty()) deadline = std::min(deadline, alarms_.begin()->first);
  if (polling || !flushed) deadline = std::min(deadline, now + kNap);
  front_.Sleep(streaming_ ? active + kSpinForFront : now, deadline);
}

}  // namespace shunter::worker
