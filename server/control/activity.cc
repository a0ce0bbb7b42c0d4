#include "server/control/activity.h"

#include <future>

#include "base/status.h"
#include "server/control/limits.h"

namespace shunter::control {
namespace {

struct Inquiry {
  UniqueFd file;
  std::promise<absl::Status> answered;
};

// A kernel can write anywhere in its worker, so the file is copied and not mapped.
absl::Status ReadActivity(const UniqueFd& file, internal::Activity& activity) {
  ASSIGN_OR_RETURN(const uint64_t size, FileSize(file.get()));
  if (size > kMaxActivityBytes) {
    return absl::ResourceExhaustedError("the worker's record takes " + FormatBytes(size) +
                                        "; the limit is " + FormatBytes(kMaxActivityBytes));
  }
  std::string bytes(size, '\0');
  RETURN_IF_ERROR(ReadAt(file.get(), 0, std::as_writable_bytes(std::span(bytes))));
  if (activity.ParseFromString(bytes)) return absl::OkStatus();
  activity.Clear();
  return absl::DataLossError("the worker's record is corrupt");
}

std::shared_ptr<Inquiry> Inquire(Worker& worker, internal::Request& request) {
  auto inquiry = std::make_shared<Inquiry>();
  request.set_id(worker.NewId());
  ++worker.inquiries;
  const auto done = [inquiry, &worker](const absl::Status& status) {
    --worker.inquiries;
    inquiry->answered.set_value(status);
  };
  const absl::Status sent =
      worker.Call(request, done, {},
                  [inquiry](internal::Reply&, UniqueFd fd) { inquiry->file = std::move(fd); });
  if (!sent.ok()) done(sent);
  return inquiry;
}

}  // namespace

std::vector<DeviceActivity> ListWorkers(const Supervisor& supervisor) {
  std::vector<DeviceActivity> devices;
  for (const auto& device : supervisor.devices()) {
    if (const auto link = device->link(); link.ok())
      devices.push_back({device->name(), link->worker});
  }
  return devices;
}

void AskWorkers(internal::Request request, Duration patience,
                std::vector<DeviceActivity>& devices) {
  std::vector<std::pair<DeviceActivity*, std::shared_ptr<Inquiry>>> asked;
  for (DeviceActivity& device : devices) {
    if (device.status.ok()) asked.emplace_back(&device, Inquire(*device.worker, request));
  }
  const Time deadline = Clock::now() + patience;
  for (const auto& [device, inquiry] : asked) {
    std::future<absl::Status> answered = inquiry->answered.get_future();
    device->status = answered.wait_until(deadline) == std::future_status::ready
                         ? answered.get()
                         : absl::DeadlineExceededError("the worker does not answer");
    if (device->status.ok()) device->status = ReadActivity(inquiry->file, device->activity);
  }
}

}  // namespace shunter::control
