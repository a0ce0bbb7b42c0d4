// shunter-worker: owns one device. shunterd starts it, with a socket and a ring on fixed fds.
#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <thread>

#include "backends/cpu/backend.h"
#include "backends/cpu/plugin.h"
#include "backends/cuda/backend.h"
#include "backends/vulkan/backend.h"
#include "base/log/log.h"
#include "base/status.h"
#include "proto/ipc/gpu_reading.h"
#include "proto/ipc/load_board.h"
#include "proto/ipc/socket.h"
#include "proto/ipc/status_message.h"
#include "proto/ipc/tally.h"
#include "server/sandbox/sandbox.h"
#include "server/worker/endpoint.h"
#include "server/worker/gauges.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {
namespace {

absl::StatusOr<std::unique_ptr<hal::Device>> OpenDevice(const internal::Start& start,
                                                        ipc::Channel& channel,
                                                        internal::Hello& hello) {
  const hal::DeviceOptions options = {
      .index = start.index(),
      .cache_directory = start.cache_directory(),
      .plain_replay = start.plain_replay(),
      .memory_budget = start.memory_budget(),
      .wake = [&channel] { channel.Wake(); },
      .urgent_lanes = !start.no_priorities(),
      .reserved_percent = start.no_priorities() ? 0 : start.reserved_percent()};
  if (start.has_cores()) {
    hello.set_device_count(1);
    return cpu::OpenCores(options, start.cores().first(), start.cores().last());
  }
  for (const hal::Backend& backend :
       {cpu::GetBackend(), cuda::GetBackend(), vulkan::GetBackend()}) {
    if (start.target() != backend.target) continue;
    ASSIGN_OR_RETURN(const uint32_t count, backend.count_devices());
    hello.set_device_count(count);
    ASSIGN_OR_RETURN(std::unique_ptr<hal::Device> device, backend.open(options));
    // The worker is the first to touch staging memory, so that lands on the GPU's node too.
    if (start.target() != "cpu") cpu::MoveToNode(device->info().numa_node);
    return device;
  }
  return absl::UnimplementedError("this build has no backend named " + Quote(start.target()));
}

void Describe(const hal::DeviceInfo& info, v1::Device& device) {
  device.set_target(info.target);
  device.set_description(Printable(info.description));
  device.set_uuid(info.uuid);
  device.set_architecture(info.architecture);
  device.set_memory_bytes(info.memory_bytes);
  device.set_numa_node(info.numa_node);
}

// After a boot, CUDA's driver makes its device files by running a setuid program, which a sandboxed
// process cannot.
void MakeCudaDeviceFiles() {
  if (access("/dev/nvidia-uvm", F_OK) == 0 || access("/proc/driver/nvidia", F_OK) != 0) return;
  const pid_t child = fork();
  if (child == 0) std::_Exit(cuda::GetBackend().count_devices().ok() ? EXIT_SUCCESS : EXIT_FAILURE);
  if (child > 0) waitpid(child, nullptr, 0);
}

absl::Status ConfineFiles(const internal::Start& start) {
  if (start.no_sandbox()) return absl::OkStatus();
  if (start.target() == "cuda") MakeCudaDeviceFiles();
  return sandbox::EnterBeforeDriver(
      {start.target() != "cpu",
       start.cache_directory(),
       {start.readable_paths().begin(), start.readable_paths().end()}});
}

// The front's second packet says that the device is to be opened. A spare gets it much later, and
// meanwhile loads what it will need. The result is to be kept until the device is open.
std::shared_ptr<void> StandBy(const internal::Start& start) {
  constexpr int kPromptMilliseconds = 100;
  pollfd front = {.fd = ipc::kWorkerSocketFd, .events = POLLIN};
  if (poll(&front, 1, kPromptMilliseconds) > 0) return nullptr;
  if (start.target() == "cuda") cuda::WarmUp();
  std::shared_ptr<void> drivers = start.target() == "vulkan" ? vulkan::WarmUp() : nullptr;
  log::Info("a spare worker stands by as process " + std::to_string(getpid()));
  while (poll(&front, 1, -1) < 0 && errno == EINTR) {
  }
  return drivers;
}

absl::Status Run() {
  constexpr int kSocket = ipc::kWorkerSocketFd;
  internal::Start start;
  if (fcntl(kSocket, F_SETFD, FD_CLOEXEC) != 0) {
    return absl::FailedPreconditionError("only shunterd can start this program");
  }
  ASSIGN_OR_RETURN(const ipc::Packet packet, ipc::ReceivePacket(kSocket, std::chrono::seconds(10)));
  if (!start.ParseFromString(packet.bytes) || packet.fds.empty())
    return absl::DataLossError("the first message is malformed");
  log::Configure(start.name(), static_cast<log::Format>(start.log_format()),
                 static_cast<log::Level>(start.log_level()));
  ASSIGN_OR_RETURN(ipc::Channel channel, ipc::Channel::Open(UniqueFd(ipc::kWorkerRingsFd).get(),
                                                            ipc::Channel::Side::kWorker));
  ASSIGN_OR_RETURN(const auto board,
                   ipc::LoadBoard::Open(packet.fds[0].get(), Mapping::Access::kReadWrite));
  std::optional<ipc::Tally> tally;
  if (packet.fds.size() > 1) {
    ASSIGN_OR_RETURN(tally, ipc::Tally::Open(packet.fds[1].get(), start.tenants_size()));
  }

  absl::Status confined = ConfineFiles(start);

  // Its own thread, so that a stuck kernel or driver cannot keep the worker alive without a front.
  std::thread([] {
    ipc::WaitForHangUp(kSocket);
    std::_Exit(EXIT_SUCCESS);
  }).detach();

  const std::shared_ptr<void> drivers = confined.ok() ? StandBy(start) : nullptr;
  internal::Hello hello;
  absl::StatusOr<std::unique_ptr<hal::Device>> device =
      confined.ok() ? OpenDevice(start, channel, hello) : confined;
  if (device.ok() && !start.no_sandbox()) confined = sandbox::EnterAfterDriver();
  if (!confined.ok()) device = confined;
  if (device.ok()) {
    Describe((*device)->info(), *hello.mutable_device());
    hello.set_runs_onnx((*device)->info().capabilities.onnx);
    hello.set_software((*device)->info().software);
  } else {
    ipc::ToMessage(device.status(), *hello.mutable_failure());
  }
  RETURN_IF_ERROR(ipc::SendPacket(kSocket, hello.SerializeAsString()));
  if (!device.ok()) return absl::OkStatus();
  // It would log each malformed record, which any client can send as fast as it likes.
  google::protobuf::SetLogHandler(nullptr);
  Endpoint endpoint(**device, channel, kSocket, &board->published(start.slot()),
                    {start.debug(), start.memory_budget(), cpu::MakePluginLoader(), start,
                     tally ? &*tally : nullptr});
  log::Error("stopping: " + endpoint.Run().ToString());
  // Work may be stuck on the device, so nothing waits for it. The system takes everything back.
  std::_Exit(EXIT_FAILURE);
}

}  // namespace
}  // namespace shunter::worker

int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == shunter::ipc::kGaugesFlag) {
    // A driver's exit handlers may hang.
    std::_Exit(shunter::worker::ServeGauges(shunter::ipc::kWorkerSocketFd));
  }
  // ONNX Runtime's wheel would otherwise report to its makers. No other thread exists yet.
  setenv("ORT_DISABLE_TELEMETRY", "1", 1);
  // A write to a client's file may pass the limit on sizes.
  std::signal(SIGXFSZ, SIG_IGN);
  const absl::Status status = shunter::worker::Run();
  if (status.ok()) return EXIT_SUCCESS;
  std::fprintf(stderr, "shunter-worker: %s\n", std::string(status.message()).c_str());
  return EXIT_FAILURE;
}
