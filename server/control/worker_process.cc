#include "server/control/worker_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/socket.h"

namespace shunter::control {
namespace {

// A dump holds clients' data, and the device is out of service until it is written. Linux pipes
// dumps to a handler at any limit but 1.
void ForbidCoreDumps(pid_t pid) {
  const rlimit one_byte = {1, 1};
  prlimit(pid, RLIMIT_CORE, &one_byte, nullptr);
}

}  // namespace

absl::StatusOr<pid_t> ExecuteWorker(std::string name, int socket, int rings) {
  // Above the numbers that they are given in the child, so that neither overwrites the other.
  const UniqueFd high_socket(fcntl(socket, F_DUPFD_CLOEXEC, ipc::kWorkerRingsFd + 1));
  const UniqueFd high_rings(fcntl(rings, F_DUPFD_CLOEXEC, ipc::kWorkerRingsFd + 1));
  if (!high_socket.valid() || (rings >= 0 && !high_rings.valid())) {
    return SystemError("cannot copy an fd", errno);
  }

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, high_socket.get(), ipc::kWorkerSocketFd);
  if (rings >= 0) posix_spawn_file_actions_adddup2(&files, high_rings.get(), ipc::kWorkerRingsFd);
  // gRPC and the HTTP server do not mark all their sockets close-on-exec.
  posix_spawn_file_actions_addclosefrom_np(&files, ipc::kWorkerRingsFd + (rings >= 0 ? 1 : 0));

  // Its own process group, so that Ctrl-C reaches only the front, which stops it in good order.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);

  std::string program = ProgramDirectory() / "shunter-worker";
  // The name is there for ps.
  const std::array<char*, 3> arguments = {program.data(), name.data(), nullptr};
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, program.c_str(), &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return SystemError("cannot start " + Quote(program), error);
  return pid;
}

absl::StatusOr<std::unique_ptr<WorkerProcess>> WorkerProcess::Spawn(const internal::Start& start,
                                                                    int board, int tally) {
  const std::string& name = start.name();
  ASSIGN_OR_RETURN(auto sockets, ipc::CreateSocketPair());
  ASSIGN_OR_RETURN(const UniqueFd rings, ipc::Channel::CreateMemory());
  ASSIGN_OR_RETURN(ipc::Channel channel,
                   ipc::Channel::Open(rings.get(), ipc::Channel::Side::kCaller));
  const std::array fds = {board, tally};
  RETURN_IF_ERROR(ipc::SendPacket(sockets.first.get(), start.SerializeAsString(),
                                  std::span(fds).first(tally >= 0 ? 2 : 1)));
  constexpr uint64_t kRecordBytes = sizeof(ipc::FlightRecord);
  ASSIGN_OR_RETURN(UniqueFd record, CreateSharedMemory("shunter-flights", kRecordBytes));
  ASSIGN_OR_RETURN(Mapping page,
                   Mapping::Shared(record.get(), kRecordBytes, Mapping::Access::kRead));
  auto worker = std::make_shared<Worker>(name, std::move(channel), std::move(sockets.first));
  ASSIGN_OR_RETURN(const pid_t pid, ExecuteWorker(name, sockets.second.get(), rings.get()));
  if (!start.no_sandbox()) ForbidCoreDumps(pid);
  return std::make_unique<WorkerProcess>(pid, std::move(worker), std::move(record),
                                         Flights(std::move(page)));
}

absl::Status WorkerProcess::Open(const internal::KeepFlightRecord& probation) {
  const UniqueFd record = std::move(record_);
  // The packet is the child's sign to go on. If the child has died, AwaitHello says how.
  const absl::Status sent = ipc::SendFds(worker_->socket(), std::array{record.get()});
  if (!absl::IsUnavailable(sent)) RETURN_IF_ERROR(sent);
  internal::Request request;
  *request.mutable_keep_flight_record() = probation;
  worker_->Send(request);
  return absl::OkStatus();
}

WorkerProcess::~WorkerProcess() {
  Kill();
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

absl::StatusOr<internal::Hello> WorkerProcess::AwaitHello() {
  const absl::StatusOr<ipc::Packet> packet =
      ipc::ReceivePacket(worker_->socket(), std::chrono::seconds(120));
  if (absl::IsDeadlineExceeded(packet.status())) {
    return absl::UnavailableError("the worker did not open its device within 120 s");
  }
  if (!packet.ok()) return absl::UnavailableError("while starting, the worker " + AwaitExit().text);
  internal::Hello hello;
  if (!hello.ParseFromString(packet->bytes))
    return absl::DataLossError("the worker's hello is malformed");
  return hello;
}

WorkerProcess::Ending WorkerProcess::AwaitExit() {
  siginfo_t ending = {};
  while (waitid(P_PID, pid_, &ending, WEXITED | WNOWAIT) < 0 && errno == EINTR) {
  }
  if (ending.si_code == CLD_EXITED) return {absl::StrCat("exited with status ", ending.si_status)};
  const char* description = sigdescr_np(ending.si_status);
  constexpr std::array kFromOutside = {SIGKILL, SIGTERM, SIGINT, SIGHUP, SIGQUIT};
  return {absl::StrCat("was killed by signal ", ending.si_status, " (",
                       description != nullptr ? description : "unknown", ")"),
          std::ranges::count(kFromOutside, ending.si_status) > 0};
}

void WorkerProcess::HangUp() { shutdown(worker_->socket(), SHUT_RDWR); }

void WorkerProcess::Kill() { kill(pid_, SIGKILL); }

}  // namespace shunter::control
