#include "clients/cpp/fork.h"

#include <unistd.h>

#include <memory>
#include <mutex>
#include <set>

namespace shunter::client::internal {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<int> fds;
};

// Never destroyed, since a connection may outlive static objects.
Registry& GetRegistry() {
  static Registry& registry = *std::make_unique<Registry>().release();
  return registry;
}

void CloseAll() {
  Registry& registry = GetRegistry();
  for (const int fd : registry.fds) close(fd);
  // Their numbers may be reused before this child forks in its turn.
  registry.fds.clear();
  registry.mutex.unlock();
}

}  // namespace

ClosedInChildren::ClosedInChildren(int fd) : fd_(fd) {
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { GetRegistry().mutex.lock(); }, [] { GetRegistry().mutex.unlock(); }, CloseAll);
  const std::lock_guard lock(GetRegistry().mutex);
  GetRegistry().fds.insert(fd_);
}

ClosedInChildren::~ClosedInChildren() {
  const std::lock_guard lock(GetRegistry().mutex);
  GetRegistry().fds.erase(fd_);
}

}  // namespace shunter::client::internal
