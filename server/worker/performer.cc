#include "server/worker/performer.h"

namespace shunter::worker {

Task Performer::Take(bool last, std::string label) {
  if (operations_.empty()) co_return absl::OkStatus();
  Pool::Pins pins;
  if (pooled_) {
    Pool& pool = services.pool;
    while (pool.frozen()) (co_await steps.Await(pool.frozen(), "the pool to move")).IgnoreError();
    CO_ASSIGN_OR_RETURN(pins, pool.Bind(operations_));
  }
  co_await steps.Issue(operations_, last, std::move(label));
  operations_.clear();
  held_.clear();
  co_return absl::OkStatus();
}

}  // namespace shunter::worker
