// Timelines as an application's semaphores, and the reverse.
#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>

#include "base/lent_fd.h"
#include "clients/cpp/connection.h"
#include "clients/cpp/vulkan/application.h"

namespace shunter::client {
namespace internal {

// Keeps a semaphore and a timeline in step. The worker does that if it can share the semaphore, and
// a thread here does if it cannot, or from when it stops: so a wait is released even if the worker
// or the daemon dies.
class SemaphoreTie {
 public:
  // The semaphore follows the timeline.
  SemaphoreTie(std::shared_ptr<const Application> application, Timeline timeline,
               Owned<VkSemaphore> semaphore)
      : application_(std::move(application)),
        timeline_(std::move(timeline)),
        owned_(std::move(semaphore)),
        handle_(owned_.get()) {}
  // The timeline follows the semaphore.
  SemaphoreTie(std::shared_ptr<const Application> application, Timeline timeline,
               VkSemaphore semaphore)
      : application_(std::move(application)), timeline_(std::move(timeline)), handle_(semaphore) {}
  ~SemaphoreTie();

  // `shareable` says that the application's side can use an fd.
  absl::Status Start(bool shareable, const Patience& patience);

  VkSemaphore handle() const { return handle_; }
  bool bridged() const { return bridged_; }

 private:
  static constexpr auto kOpaque = VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT;
  // For a worker that is stuck.
  static constexpr auto kLongestParting = std::chrono::seconds(5);

  bool inward() const { return owned_ == nullptr; }
  LocalSocket& socket() const { return Access::Of(timeline_)->connection->local()->socket(); }

  absl::Status HandToWorker(const Patience& patience);
  void Run(const std::stop_token& stop);
  void FollowTimeline(const std::stop_token& stop, const Patience& patience) const;
  void FollowSemaphore(const std::stop_token& stop) const;
  absl::StatusOr<uint64_t> Read() const;
  bool Raise(uint64_t value) const;
  // Returns whether the timeline can rise further.
  bool PassIn(const absl::StatusOr<uint64_t>& value) const;

  const std::shared_ptr<const Application> application_;
  const Timeline timeline_;
  const Owned<VkSemaphore> owned_;
  VkSemaphore handle_;
  // See local::v1::ShareSemaphore. Absent if the worker has never had the semaphore.
  std::optional<Timeline> lease_;
  std::atomic<bool> bridged_ = false;
  std::jthread thread_;
};

absl::Status SemaphoreTie::Start(bool shareable, const Patience& patience) {
  const std::shared_ptr<Resource>& timeline = Access::Of(timeline_);
  if (timeline->connection != Access::Of(application_->client)) {
    return absl::InvalidArgumentError("the timeline belongs to another client");
  }
  RETURN_IF_ERROR(timeline_.Wait(0, patience).status());
  if (inward() && !timeline->may_signal) {
    return absl::PermissionDeniedError("the timeline was granted for waiting only");
  }
  // So that its release cannot overtake a signal.
  if (inward()) timeline->settling = true;
  if (shareable && application_->shares_semaphores && application_->neighbour_is_vulkan) {
    // Whatever else stands in the way, the bridge does as well.
    if (absl::Status status = HandToWorker(patience); GaveUp(status)) return status;
  }
  bridged_ = !lease_;
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  return absl::OkStatus();
}

absl::Status SemaphoreTie::HandToWorker(const Patience& patience) {
  const Application& application = *application_;
  int number = -1;
  if (inward()) {
    const VkSemaphoreGetFdInfoKHR info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_GET_FD_INFO_KHR,
                                          .semaphore = handle_,
                                          .handleType = kOpaque};
    RETURN_IF_ERROR(FromVulkan(application.vkGetSemaphoreFdKHR(application.device, &info, &number),
                               "export the semaphore"));
  }
  const UniqueFd fd(number);
  ASSIGN_OR_RETURN(const Timeline lease, application.client.CreateTimeline(patience));
  local::v1::Request request;
  local::v1::ShareSemaphore& share = *request.mutable_share_semaphore();
  share.set_device(application.neighbour);
  share.set_timeline(Access::Of(timeline_)->handle);
  share.set_lease(Access::Of(lease)->handle);
  *share.mutable_driver() = application.driver;
  ASSIGN_OR_RETURN(const LocalSocket::Answer answer,
                   socket().Call(request, patience, {&number, inward() ? 1U : 0U}));
  if (!inward()) {
    if (answer.fds.size() != 1) return absl::ResourceExhaustedError("an fd did not arrive");
    RETURN_IF_ERROR(LendFd(answer.fds[0].get(), [&](int lent) {
      const VkImportSemaphoreFdInfoKHR info = {
          .sType = VK_STRUCTURE_TYPE_IMPORT_SEMAPHORE_FD_INFO_KHR,
          .semaphore = handle_,
          .handleType = kOpaque,
          .fd = lent};
      return FromVulkan(application.vkImportSemaphoreFdKHR(application.device, &info),
                        "import the semaphore");
    }));
  }
  lease_ = lease;
  return absl::OkStatus();
}

SemaphoreTie::~SemaphoreTie() {
  if (!thread_.joinable()) return;
  thread_.request_stop();
  // So that whatever the application does with its semaphore afterwards reaches no timeline.
  if (lease_ && lease_->Signal(1, {kLongestParting}).ok()) {
    lease_->Wait(2, {kLongestParting}).IgnoreError();
  }
  thread_.join();
  if (inward()) PassIn(Read());
}

void SemaphoreTie::Run(const std::stop_token& stop) {
  const Patience patience = {.interrupted = [&] { return stop.stop_requested(); }};
  if (lease_) lease_->Wait(1, patience).IgnoreError();
  if (stop.stop_requested()) return;
  bridged_ = true;
  if (inward()) {
    FollowSemaphore(stop);
  } else {
    FollowTimeline(stop, patience);
  }
}

void SemaphoreTie::FollowTimeline(const std::stop_token& stop, const Patience& patience) const {
  for (uint64_t passed = 0; passed != VulkanSemaphore::kFailed;) {
    const absl::StatusOr<uint64_t> reached = timeline_.Wait(passed + 1, patience);
    passed = reached.value_or(VulkanSemaphore::kFailed);
    if (stop.stop_requested() || !Raise(passed)) return;
  }
}

void SemaphoreTie::FollowSemaphore(const std::stop_token& stop) const {
  for (uint64_t next = 1; !stop.stop_requested();) {
    const VkSemaphoreWaitInfo info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                      .semaphoreCount = 1,
                                      .pSemaphores = &handle_,
                                      .pValues = &next};
    const VkResult result = application_->vkWaitSemaphores(
        application_->device, &info, std::chrono::nanoseconds(kInterruptInterval).count());
    if (result == VK_TIMEOUT) continue;
    const absl::StatusOr<uint64_t> value =
        result == VK_SUCCESS ? Read() : FromVulkan(result, "wait for the semaphore");
    if (!PassIn(value)) return;
    next = *value + 1;
  }
}

absl::StatusOr<uint64_t> SemaphoreTie::Read() const {
  uint64_t value = 0;
  RETURN_IF_ERROR(
      FromVulkan(application_->vkGetSemaphoreCounterValue(application_->device, handle_, &value),
                 "read the semaphore"));
  return value;
}

// It fails only if the application's device is lost, which ends its waits too.
bool SemaphoreTie::Raise(uint64_t value) const {
  const absl::StatusOr<uint64_t> current = Read();
  if (!current.ok() || *current >= value) return current.ok();
  const VkSemaphoreSignalInfo info = {
      .sType = VK_STRUCTURE_TYPE_SEMAPHORE_SIGNAL_INFO,
      .semaphore = handle_,
      .value = *current + std::min(value - *current, application_->longest_step)};
  return application_->vkSignalSemaphore(application_->device, &info) == VK_SUCCESS;
}

bool SemaphoreTie::PassIn(const absl::StatusOr<uint64_t>& value) const {
  const uint64_t reached = value.value_or(VulkanSemaphore::kFailed);
  absl::Status failure = value.status();
  if (reached == VulkanSemaphore::kFailed) {
    failure.Update(absl::AbortedError("the application's semaphore has failed"));
  }
  socket().Settle(Access::Of(timeline_)->handle, reached, failure);
  return failure.ok();
}

}  // namespace internal

VkSemaphore VulkanSemaphore::handle() const { return tie_->handle(); }

bool VulkanSemaphore::bridged() const { return tie_->bridged(); }

VkExternalSemaphoreHandleTypeFlags Vulkan::semaphore_handle_types() const {
  return application_->shares_semaphores ? VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT : 0;
}

absl::StatusOr<VulkanSemaphore> Vulkan::ExportTimeline(const Timeline& timeline,
                                                       const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  const internal::Application& application = *application_;
  const VkSemaphoreTypeCreateInfo type = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
  VkSemaphore semaphore = nullptr;
  RETURN_IF_ERROR(internal::FromVulkan(
      application.vkCreateSemaphore(application.device, &info, nullptr, &semaphore),
      "create a semaphore"));
  auto tie = internal::ShareUnlessForked(std::make_unique<internal::SemaphoreTie>(
      application_, timeline, application.Own(semaphore, application.vkDestroySemaphore)));
  RETURN_IF_ERROR(tie->Start(/*shareable=*/true, patience));
  return VulkanSemaphore(std::move(tie));
}

absl::StatusOr<VulkanSemaphore> Vulkan::ImportSemaphore(
    VkSemaphore semaphore, VkExternalSemaphoreHandleTypeFlags exportable_as,
    const Timeline& timeline, const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  if (semaphore == nullptr) return absl::InvalidArgumentError("the VkSemaphore is null");
  auto tie = internal::ShareUnlessForked(
      std::make_unique<internal::SemaphoreTie>(application_, timeline, semaphore));
  RETURN_IF_ERROR(tie->Start((exportable_as & semaphore_handle_types()) != 0, patience));
  return VulkanSemaphore(std::move(tie));
}

}  // namespace shunter::client
