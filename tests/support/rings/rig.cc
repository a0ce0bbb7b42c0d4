#include "tests/support/rings/rig.h"

#include <sys/eventfd.h>

#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "proto/ipc/socket.h"
#include "proto/ipc/status_message.h"
#include "proto/ipc/step.h"
#include "proto/ipc/submission.h"
#include "tests/support/copier.h"

namespace shunter::test {
namespace {

constexpr uint64_t kHandlesPerClient = 16;
constexpr uint64_t kModule = 1;

Mapping MapAll(const UniqueFd& fd) {
  return Mapping::Shared(fd.get(), FileSize(fd.get()).value(), Mapping::Access::kReadWrite).value();
}

}  // namespace

RingsRig::RingsRig(const hal::Capabilities& capabilities)
    : sockets_(ipc::CreateSocketPair().value()),
      device_(capabilities),
      endpoint_(device_, worker_, sockets_.second.get()) {
  Await(absl::StrCat("load_module { key: ", kModule, " }"), std::array{CopierFile().get()});
}

RingsRig::Peer& RingsRig::Attach(uint64_t client) {
  const UniqueFd staging = CreateSharedMemory("staging", kBufferBytes).value();
  const auto create = [&](uint64_t index, const char* rest) {
    return absl::StrCat("create_buffer { handle: ", client * kHandlesPerClient + index,
                        " size: ", kBufferBytes, rest, "}");
  };
  Await(create(0, ""));
  Await(create(1, " imported: HOST staging: true"), std::array{staging.get()});

  const UniqueFd rings = ipc::Channel::CreateMemory().value();
  UniqueFd doorbell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  EXPECT_OK(ipc::SendFds(sockets_.first.get(), std::array{rings.get(), doorbell.get()}));
  Send(Parse<internal::Request>(absl::StrCat("id: ", client, " attach_client {}")));
  Peer peer = {
      ipc::Channel::Open(rings.get(), ipc::Channel::Side::kCaller, std::move(doorbell)).value(),
      MapAll(rings), MapAll(staging)};
  return peers_.emplace(client, std::move(peer)).first->second;
}

uint64_t RingsRig::Request(const std::string& text) {
  Send(Parse<internal::Request>(absl::StrCat("id: ", ++last_id_, " ", text)));
  return last_id_;
}

void RingsRig::Await(const std::string& text, std::span<const int> fds) {
  if (!fds.empty()) {
    EXPECT_OK(ipc::SendFds(sockets_.first.get(), fds));
  }
  EXPECT_OK(AwaitReply(Request(text)));
}

absl::Status RingsRig::AwaitReply(uint64_t id) {
  if (RunUntil([&] { return replies_.contains(id); })) return replies_[id];
  return absl::DeadlineExceededError("there was no reply");
}

void RingsRig::Turn(Duration elapsed) {
  EXPECT_OK(endpoint_.Turn(now_ += elapsed));
  worker_.Flush();
  Answer();
}

void RingsRig::Answer() {
  std::string record;
  while (front_.Receive(record).value()) {
    internal::Reply reply;
    ASSERT_TRUE(reply.ParseFromString(record));
    if (reply.has_fd()) {
      EXPECT_OK(ipc::ReceiveFds(sockets_.first.get(), 1));
    }
    if (reply.has_report()) {
      Answer(reply.id(), reply.report());
    } else if (const auto peer = peers_.find(reply.id()); peer != peers_.end()) {
      peer->second.closure = ipc::FromMessage(reply.status());
    } else {
      replies_[reply.id()] = ipc::FromMessage(reply.status());
    }
  }
  front_.Flush();
}

void RingsRig::Answer(uint64_t client, const internal::Report& report) {
  internal::Request last;
  internal::Answer& answer = *last.mutable_answer();
  answer.set_client(client);
  if (!report.has_question()) return Send(last);

  bool owned = !report.has_refusal();
  const auto teach = [&](uint64_t handle, internal::Answer::Known& known) {
    owned = owned && handle / kHandlesPerClient == client;
    known.set_handle(handle);
    known.set_object(handle);
    known.set_may_signal(true);
    return handle;
  };
  internal::Request request;
  request.set_id(++last_id_);
  internal::Submit& submit = *request.mutable_submit();
  submit.set_client(client);
  submit.set_module(kModule);
  answer.set_module(kModule);
  v1::Submission& submission = *submit.mutable_submission() = report.question();
  ipc::TranslateBuffers(submission,
                        [&](uint64_t one) { return teach(one, *answer.add_buffers()); });
  if (submission.queue() != 0) teach(submission.queue(), *answer.mutable_queue());
  for (const auto* points : {&submission.waits(), &submission.signals()}) {
    for (const v1::TimelinePoint& point : *points) teach(point.timeline(), *answer.add_timelines());
  }
  if (owned) {
    Send(request);
  } else {
    answer.Clear();
    answer.set_client(client);
    ipc::ToMessage(absl::NotFoundError("no such handle"), *answer.mutable_failure());
  }
  Send(last);
}

bool RingsRig::RunUntil(const std::function<bool()>& done) {
  const Time deadline = Clock::now() + std::chrono::minutes(1);
  while (!done()) {
    if (Clock::now() > deadline) return false;
    for (const hal::Ticket ticket : device_.Runnable()) device_.End(ticket);
    Turn();
    std::this_thread::yield();
  }
  return true;
}

std::string RecordOf(const std::string& submission) {
  const auto given = Parse<v1::Submission>(submission);
  ipc::Step step = {.header = {.kind = ipc::StepKind::kBarrier,
                               .id = given.id(),
                               .queue = given.queue(),
                               .timeout_microseconds = given.timeout_microseconds()}};
  for (const auto& point : given.waits()) step.waits.push_back({point.timeline(), point.value()});
  for (const auto& point : given.signals()) {
    step.signals.push_back({point.timeline(), point.value()});
  }
  std::string payload;
  const auto take = [&](ipc::StepKind kind, const auto& work) {
    step.header.kind = kind;
    step.payload = payload = work.SerializeAsString();
  };
  if (given.has_call()) take(ipc::StepKind::kCall, given.call());
  if (given.has_copy()) take(ipc::StepKind::kCopy, given.copy());
  if (given.has_fill()) take(ipc::StepKind::kFill, given.fill());
  std::string record;
  step.WriteTo(record);
  return record;
}

std::optional<absl::Status> TakeCompletion(ipc::Channel& channel) {
  std::string record;
  if (!channel.Receive(record).value()) return std::nullopt;
  ipc::CompletionHeader header = {};
  record.copy(reinterpret_cast<char*>(&header), sizeof(header));
  return absl::Status(static_cast<absl::StatusCode>(header.code), record.substr(sizeof(header)));
}

}  // namespace shunter::test
