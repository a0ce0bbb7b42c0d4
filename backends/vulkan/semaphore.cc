#include "backends/vulkan/semaphore.h"

#include <chrono>

#include "base/lent_fd.h"

namespace shunter::vulkan {
namespace {

// Its errors may be the other process's doing, so none of them counts as the loss of the device.
class Semaphore final : public hal::Semaphore {
 public:
  Semaphore(const Context& context, Owned<VkSemaphore> handle)
      : context_(context), handle_(std::move(handle)) {}

  absl::StatusOr<uint64_t> Wait(uint64_t value, Duration patience) override {
    const VkResult result =
        context_.Wait({handle_.get(), value}, std::chrono::nanoseconds(patience).count());
    if (result != VK_TIMEOUT) RETURN_IF_ERROR(ToStatus(result, "wait for the semaphore"));
    uint64_t current = 0;
    RETURN_IF_ERROR(ToStatus(
        context_.api().vkGetSemaphoreCounterValue(context_.device(), handle_.get(), &current),
        "read the semaphore"));
    return current;
  }

  absl::Status Raise(uint64_t value) override {
    // Not a read of its value, after which Debian 12's validation layer refuses every signal.
    if (context_.Wait({handle_.get(), value}, 0) == VK_SUCCESS) return absl::OkStatus();
    const VkSemaphoreSignalInfo info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_SIGNAL_INFO,
                                        .semaphore = handle_.get(),
                                        .value = value};
    return ToStatus(context_.api().vkSignalSemaphore(context_.device(), &info),
                    "signal the semaphore");
  }

 private:
  const Context& context_;
  const Owned<VkSemaphore> handle_;
};

absl::StatusOr<hal::SharedSemaphore> ImportSemaphore(Context& context, int fd) {
  ASSIGN_OR_RETURN(Owned<VkSemaphore> handle, context.CreateTimeline());
  RETURN_IF_ERROR(LendFd(fd, [&](int lent) {
    const VkImportSemaphoreFdInfoKHR info = {
        .sType = VK_STRUCTURE_TYPE_IMPORT_SEMAPHORE_FD_INFO_KHR,
        .semaphore = handle.get(),
        .handleType = kOpaqueSemaphore,
        .fd = lent};
    return ToStatus(context.api().vkImportSemaphoreFdKHR(context.device(), &info),
                    "import the semaphore");
  }));
  return hal::SharedSemaphore{std::make_unique<Semaphore>(context, std::move(handle))};
}

absl::StatusOr<hal::SharedSemaphore> ExportSemaphore(Context& context) {
  const VkExportSemaphoreCreateInfo exported = {
      .sType = VK_STRUCTURE_TYPE_EXPORT_SEMAPHORE_CREATE_INFO, .handleTypes = kOpaqueSemaphore};
  ASSIGN_OR_RETURN(Owned<VkSemaphore> handle, context.CreateTimeline(&exported));
  const VkSemaphoreGetFdInfoKHR info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_GET_FD_INFO_KHR,
                                        .semaphore = handle.get(),
                                        .handleType = kOpaqueSemaphore};
  int fd = -1;
  RETURN_IF_ERROR(ToStatus(context.api().vkGetSemaphoreFdKHR(context.device(), &info, &fd),
                           "export a semaphore"));
  return hal::SharedSemaphore{std::make_unique<Semaphore>(context, std::move(handle)),
                              UniqueFd(fd)};
}

}  // namespace

absl::StatusOr<hal::SharedSemaphore> ShareSemaphore(Context& context, const UniqueFd& fd) {
  RETURN_IF_ERROR(context.health());
  if (!context.card().shares_semaphores) {
    return absl::FailedPreconditionError(context.card().name +
                                         " does not share timeline semaphores by fd");
  }
  return fd.valid() ? ImportSemaphore(context, fd.get()) : ExportSemaphore(context);
}

}  // namespace shunter::vulkan
