#include "server/control/relays.h"

#include <algorithm>

#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "server/control/limits.h"

namespace shunter::control {
namespace {

// A bus takes 100 µs or more over this, beside which a trip through the front is small.
constexpr uint64_t kRelayBlockBytes = 4 << 20;
constexpr int kBlocksPerCopy = 2;

// A buffer as one worker names it, and an offset in it.
struct CopyEnd {
  uint64_t handle = 0;
  uint64_t offset = 0;
};

void CopyOn(Worker& worker, CopyEnd from, CopyEnd to, uint64_t size, const Relays::Copy& whole,
            const Done& done) {
  internal::Request request;
  request.set_id(worker.NewId());
  request.mutable_submit()->set_priority(whole.priority);
  request.mutable_submit()->set_tenant(whole.tenant);
  v1::Copy& copy = *request.mutable_submit()->mutable_submission()->mutable_copy();
  copy.set_source(from.handle);
  copy.set_source_offset(from.offset);
  copy.set_destination(to.handle);
  copy.set_destination_offset(to.offset);
  copy.set_size(size);
  if (const absl::Status sent = worker.Call(request, done); !sent.ok()) done(sent);
}

bool InHostMemory(const Buffer& buffer) {
  return buffer.fd() >= 0 && buffer.memory().kind() == local::v1::Memory::HOST;
}

}  // namespace

// One copy through host memory. Each block takes the next piece as soon as it is empty.
class Relays::Staged : public std::enable_shared_from_this<Staged> {
 public:
  Staged(Relays& relays, std::shared_ptr<const Copy> copy, Done done)
      : relays_(relays),
        copy_(std::move(copy)),
        done_(std::move(done)),
        blocks_(copy_->size > kRelayBlockBytes ? kBlocksPerCopy : 1) {}

  void Start() {
    for (int count = blocks_; count > 0; --count) {
      relays_.TakeBlock(copy_->from_link, [self = shared_from_this()](const auto& block) {
        if (!block.ok()) return self->Retire(block.status());
        self->Share(*block);
      });
    }
  }

 private:
  void Share(const std::shared_ptr<Buffer>& block) {
    block->ReachFrom(copy_->to_link.worker, [self = shared_from_this(), block](const auto& alias) {
      if (!alias.ok()) return self->Retire(WithContext(alias.status(), self->copy_->to->device()));
      self->MoveNextPiece(block, *alias);
    });
  }

  void MoveNextPiece(const std::shared_ptr<Buffer>& block, uint64_t alias) {
    std::unique_lock lock(mutex_);
    const uint64_t offset = next_;
    const uint64_t size = outcome_.ok() ? std::min(copy_->size - offset, kRelayBlockBytes) : 0;
    next_ += size;
    lock.unlock();
    if (size == 0) {
      relays_.ReturnBlock(block);
      return Retire(absl::OkStatus());
    }
    const auto self = shared_from_this();
    const Done emptied = [self, block, alias](const absl::Status& status) {
      if (!status.ok()) return self->Retire(status);
      self->MoveNextPiece(block, alias);
    };
    const Done filled = [self, emptied, alias, offset, size](const absl::Status& status) {
      if (!status.ok()) return self->Retire(status);
      const Copy& copy = *self->copy_;
      CopyOn(*copy.to_link.worker, {alias}, {copy.to->handle(), copy.to_offset + offset}, size,
             copy, emptied);
    };
    CopyOn(*copy_->from_link.worker, {copy_->from->handle(), copy_->from_offset + offset},
           {block->handle()}, size, *copy_, filled);
  }

  // A block has no more to do.
  void Retire(const absl::Status& status) {
    std::unique_lock lock(mutex_);
    outcome_.Update(status);
    if (--blocks_ > 0) return;
    lock.unlock();
    done_(outcome_);
    relays_.Admit(1);
  }

  Relays& relays_;
  const std::shared_ptr<const Copy> copy_;
  const Done done_;
  std::mutex mutex_;
  int blocks_;
  uint64_t next_ = 0;
  absl::Status outcome_;
};

Worker::Inspect Relays::Serve(std::shared_ptr<const Copy> copy, std::shared_ptr<Worker> worker) {
  return
      [this, copy = std::move(copy), worker = std::move(worker)](internal::Reply& reply, UniqueFd) {
        if (!reply.has_report()) return;
        Run(*copy, [worker, id = reply.id()](const absl::Status& status) {
          internal::Request request;
          request.mutable_relayed()->set_id(id);
          if (!status.ok()) ipc::ToMessage(status, *request.mutable_relayed()->mutable_outcome());
          worker->Send(request);
        });
      };
}

void Relays::Run(Copy given, const Done& ended) {
  given.from_link = given.from->link();
  given.to_link = given.to->link();
  const auto copy = std::make_shared<const Copy>(std::move(given));
  const auto check_workers = [copy] {
    absl::Status health = copy->from_link.worker->health();
    health.Update(copy->to_link.worker->health());
    return health;
  };
  absl::Status usable = copy->from->CheckAlive();
  usable.Update(copy->to->CheckAlive());
  usable.Update(check_workers());
  usable.Update(copy->from->CheckTrusted());
  if (!usable.ok() || copy->size == 0) return ended(usable);
  const Done done = [this, copy, check_workers, ended](const absl::Status& status) {
    if (status.ok()) {
      copy->to->NoteOverwritten(copy->to_offset, copy->size);
    } else if (const absl::Status death = check_workers(); !death.ok()) {
      const std::lock_guard lock(suspecting_);
      copy->to->Suspect(death);
    }
    ended(status);
  };
  // The destination pulls if it can, which leaves the bytes in the cache that will want them.
  const bool pulls = InHostMemory(*copy->from) || !InHostMemory(*copy->to);
  const std::shared_ptr<Worker>& worker = (pulls ? copy->to_link : copy->from_link).worker;
  Buffer& other = pulls ? *copy->from : *copy->to;
  other.ReachFrom(worker, [=, this](const absl::StatusOr<uint64_t>& alias) {
    if (!alias.ok()) return Stage(copy, done);
    CopyOn(*worker, {pulls ? *alias : copy->from->handle(), copy->from_offset},
           {pulls ? copy->to->handle() : *alias, copy->to_offset}, copy->size, *copy,
           [copy, done](const absl::Status& status) { done(status); });
  });
}

void Relays::Stage(const std::shared_ptr<const Copy>& copy, const Done& done) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::make_shared<Staged>(*this, copy, done));
  }
  Admit(0);
}

void Relays::Admit(size_t ended) {
  std::unique_lock lock(mutex_);
  running_ -= ended;
  // A copy that fails at once comes back here, and a long line of them would overflow the stack.
  if (std::exchange(admitting_, true)) return;
  while (running_ < kMaxStagedCopies && !waiting_.empty()) {
    std::shared_ptr<Staged> next = std::move(waiting_.front());
    waiting_.pop_front();
    ++running_;
    lock.unlock();
    std::exchange(next, nullptr)->Start();
    lock.lock();
  }
  admitting_ = false;
}

void Relays::TakeBlock(const Link& link, const Buffer::Created& taken) {
  std::unique_lock lock(mutex_);
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const auto& block) {
    return block->worker() == link.worker;
  });
  if (found != idle_.rend()) {
    const std::shared_ptr<Buffer> block = std::move(*found);
    idle_.erase(std::next(found).base());
    lock.unlock();
    return taken(block);
  }
  lock.unlock();
  absl::StatusOr<UniqueFd> memory = CreateSharedMemory("shunter-relay", kRelayBlockBytes);
  if (!memory.ok()) return taken(memory.status());
  Buffer::Create(link, Buffer::kOwnHandle | link.worker->NewId(),
                 {kRelayBlockBytes, *std::move(memory)}, taken);
}

void Relays::ReturnBlock(std::shared_ptr<Buffer> block) {
  // Declared first, so that it goes after the lock is released.
  std::shared_ptr<Buffer> dropped;
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(block));
  if (idle_.size() <= kMaxStagedCopies * kBlocksPerCopy) return;
  dropped = std::move(idle_.front());
  idle_.pop_front();
}

}  // namespace shunter::control
