#include "server/sandbox/system_calls.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <initializer_list>
#include <memory>

#include "absl/strings/str_split.h"
#include "base/status.h"

namespace shunter::sandbox {
namespace {

// By name, since each architecture lacks some. Landlock decides which files these can reach.
constexpr char kAlwaysAllowed[] =
    // Memory
    "brk mmap munmap mremap mprotect madvise mincore mlock mlock2 munlock msync membarrier "
    "memfd_create mbind get_mempolicy set_mempolicy "
    // Fds
    "read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek close "
    "close_range "
    "dup dup2 dup3 pipe pipe2 eventfd eventfd2 ftruncate fallocate fsync fdatasync fadvise64 flock "
    "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait "
    "epoll_pwait2 timerfd_create timerfd_settime timerfd_gettime "
    "sendmsg recvmsg sendto recvfrom getsockopt setsockopt getsockname getpeername shutdown "
    // Files
    "open openat stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 "
    "readlink readlinkat getdents getdents64 getcwd mkdir mkdirat rmdir unlink unlinkat rename "
    "renameat renameat2 umask "
    // Threads, signals and time
    "futex futex_waitv set_robust_list rseq set_tid_address gettid exit exit_group prctl "
    "arch_prctl "
    "sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_getscheduler "
    "sched_getattr "
    "sched_get_priority_min sched_get_priority_max sched_setattr getpriority setpriority getcpu "
    "rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend "
    "sigaltstack restart_syscall pause nanosleep clock_nanosleep clock_gettime clock_getres "
    "gettimeofday time times "
    // Questions
    "getpid getppid getuid geteuid getgid getegid getresuid getresgid getgroups capget getrlimit "
    "getrusage sysinfo uname getrandom";

class Filter {
 public:
  bool valid() const { return context_ != nullptr; }

  // It applies if all the conditions hold.
  void Add(uint32_t action, const char* name, std::initializer_list<scmp_arg_cmp> conditions = {}) {
    const int number = seccomp_syscall_resolve_name(name);
    if (number < 0 || error_ != 0) return;
    error_ = -seccomp_rule_add_array(context_.get(), action, number, conditions.size(),
                                     conditions.begin());
  }

  absl::Status Load() {
    if (error_ == 0) error_ = -seccomp_attr_set(context_.get(), SCMP_FLTATR_CTL_TSYNC, 1);
    // Otherwise older kernels slow every kernel down, to guard it from its own process.
    if (error_ == 0) seccomp_attr_set(context_.get(), SCMP_FLTATR_CTL_SSB, 1);
    if (error_ == 0) error_ = -seccomp_load(context_.get());
    return error_ == 0 ? absl::OkStatus() : SystemError("cannot load the seccomp filter", error_);
  }

 private:
  std::unique_ptr<void, decltype(&seccomp_release)> context_ = {seccomp_init(SCMP_ACT_ERRNO(EPERM)),
                                                                seccomp_release};
  int error_ = 0;
};

// The kernel ignores the upper half of an int.
scmp_arg_cmp IntIs(unsigned argument, uint32_t value, uint32_t mask = UINT32_MAX) {
  return {argument, SCMP_CMP_MASKED_EQ, mask, value};
}

void AllowFileControl(Filter& filter) {
  // F_SETOWN and its like would have the kernel signal another process.
  for (const int command :
       {F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK, F_SETLKW,
        F_OFD_SETLK, F_OFD_SETLKW, F_ADD_SEALS, F_GET_SEALS}) {
    filter.Add(SCMP_ACT_ALLOW, "fcntl", {IntIs(1, command)});
  }
  // Requests of terminals can type into one, those of sockets can name a process to signal, and
  // those of file systems can change a file that is only open for reading.
  for (uint32_t type = 0; type <= UINT8_MAX; ++type) {
    if (type == _IOC_TYPE(TIOCSTI) || type == _IOC_TYPE(SIOCSPGRP) || type == 'f' || type == 'X') {
      continue;
    }
    filter.Add(SCMP_ACT_ALLOW, "ioctl",
               {IntIs(1, type << _IOC_TYPESHIFT, UINT8_MAX << _IOC_TYPESHIFT)});
  }
  for (const uint32_t request : {TCGETS, FIONREAD, FIONBIO, FIOCLEX}) {
    filter.Add(SCMP_ACT_ALLOW, "ioctl", {IntIs(1, request)});
  }
}

}  // namespace

absl::Status ConfineSystemCalls() {
  // Level 2 has filters for all threads at once.
  if (seccomp_api_get() < 2) return absl::UnimplementedError("seccomp is not available");
  Filter filter;
  if (!filter.valid()) return absl::InternalError("cannot make a seccomp filter");
  for (const auto name : absl::StrSplit(kAlwaysAllowed, ' ')) {
    filter.Add(SCMP_ACT_ALLOW, std::string(name).c_str());
  }
  AllowFileControl(filter);
  filter.Add(SCMP_ACT_ALLOW, "clone", {IntIs(0, CLONE_THREAD, CLONE_THREAD)});
  // A filter cannot see its flags. The C library then uses the older call.
  filter.Add(SCMP_ACT_ERRNO(ENOSYS), "clone3");
  for (const char* name : {"kill", "tgkill"})
    filter.Add(SCMP_ACT_ALLOW, name, {IntIs(0, getpid())});
  filter.Add(SCMP_ACT_ALLOW, "prlimit64", {IntIs(0, 0)});
  // A datagram socket could send to any address.
  for (const uint32_t type : {SOCK_STREAM, SOCK_SEQPACKET}) {
    filter.Add(SCMP_ACT_ALLOW, "socketpair", {IntIs(0, AF_UNIX), IntIs(1, type, 0xF)});
  }
  return filter.Load();
}

}  // namespace shunter::sandbox
