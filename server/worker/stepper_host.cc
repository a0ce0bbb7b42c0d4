// A call's host calls and file transfers.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/module/container.h"
#include "server/module/limits.h"
#include "server/worker/callback.h"
#include "server/worker/client_file.h"
#include "server/worker/stepper.h"

namespace shunter::worker {
namespace {

// Of one plug-in.
constexpr int kMaxOverdueCalls = 8;

// It still lacks its memory.
std::shared_ptr<HostJob> LayOutJob(const module::v1::HostCall& call,
                                   const std::vector<hal::View>& tensors) {
  auto job = std::make_shared<HostJob>();
  for (const hal::View& view : tensors) {
    const bool written = std::cmp_greater_equal(job->tensors.size(), call.read_size());
    job->tensors.push_back({view.type, view.shape, job->size, view.range.size, written});
    job->size += module::RoundUp(view.range.size, hal::kAlignment);
  }
  const uint32_t given = call.timeout_milliseconds();
  job->timeout = std::chrono::milliseconds(given == 0 ? module::kDefaultHostMilliseconds : given);
  return job;
}

}  // namespace

Task Stepper::Act(const module::ListedCommand& action, const module::HostStep& step,
                  const Spans& bindings) {
  const module::v1::FileTransfer* transfer = module::FileTransferOf(*action.command);
  if (transfer == nullptr) co_return co_await CallHost(action, step, bindings);
  CO_RETURN_IF_ERROR(co_await performer_.Step());
  CO_RETURN_IF_ERROR(co_await Join());
  const auto move = action.command->has_read_file() ? ReadFromFile : WriteToFile;
  const absl::Status moved =
      co_await move(performer_, work_.attachments.at(transfer->file())->file, step.position,
                    Locate(step.tensors.front().range, bindings));
  co_return WithContext(moved, Name(action.Label()) + ": file " + Quote(transfer->file()));
}

Task Stepper::CallHost(const module::ListedCommand& action, const module::HostStep& step,
                       const Spans& bindings) {
  const module::v1::HostCall& call = action.command->host_call();
  const std::shared_ptr<HostJob> job = LayOutJob(call, step.tensors);
  std::string label = Name(action.Label());
  auto memory = co_await steps_.Await(services_.loans.OnHost(job->size), "memory");
  CO_RETURN_IF_ERROR(WithContext(memory.status(), label));
  job->memory = *std::move(memory);
  for (size_t i = 0; i < job->tensors.size(); ++i) {
    performer_.Add(
        hal::Transfer{Locate(step.tensors[i].range, bindings), job->SpanOf(job->tensors[i])});
  }
  CO_RETURN_IF_ERROR(co_await performer_.Step());
  CO_RETURN_IF_ERROR(co_await Join());

  std::string callee =
      call.has_plugin() ? "plugin " + Quote(call.plugin()) : "callback " + Quote(call.callback());
  host_call_.emplace(HostCall{StartHostCall(call, job), std::move(label), std::move(callee)});
  if (call.write().empty() && work_.debug == v1::NO_DEBUGGING) co_return absl::OkStatus();
  CO_RETURN_IF_ERROR(co_await Join());
  for (size_t i = call.read_size(); i < job->tensors.size(); ++i) {
    performer_.Add(
        hal::Transfer{job->SpanOf(job->tensors[i]), Locate(step.tensors[i].range, bindings)});
  }
  performer_.Hold(job);
  co_return absl::OkStatus();
}

Outcome Stepper::StartHostCall(const module::v1::HostCall& call,
                               std::shared_ptr<const HostJob> job) {
  if (call.has_callback()) {
    return work_.attachments.at(call.callback())->callback->Call(std::move(job));
  }
  std::vector<std::span<std::byte>> tensors;
  tensors.reserve(job->tensors.size());
  for (const HostJob::Tensor& tensor : job->tensors) tensors.push_back(job->BytesOf(tensor));
  const LoadedModule::Plugin& plugin = work_.loaded->plugins.at(call.plugin());
  if (*plugin.overdue >= kMaxOverdueCalls) {
    Outcome refused = std::make_shared<Eventual<void>>();
    Settle(*refused,
           absl::ResourceExhaustedError(absl::StrCat(
               *plugin.overdue, " of its calls have hung, and still have their threads")));
    return refused;
  }
  const Duration timeout = job->timeout;
  return services_.background.RunWithin(
      Background::Kind::kPlugins, timeout,
      [module = work_.loaded, &plugin, tensors] { return plugin.function(tensors); },
      std::move(job), plugin.overdue);
}

Task Stepper::Join() {
  if (!host_call_) co_return absl::OkStatus();
  const HostCall call = *std::exchange(host_call_, std::nullopt);
  const auto ended = co_await steps_.Await(call.outcome, call.callee);
  if (ended.ok()) co_return absl::OkStatus();
  co_return WithContext(ended.status(), call.label + ": " + call.callee);
}

}  // namespace shunter::worker
