#include "backends/cuda/partition.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::cuda {

absl::StatusOr<std::unique_ptr<Partition>> Partition::Create(CUdevice device, uint32_t percent) {
  CUdevResource all = {};
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM));
  const unsigned count = (all.sm.smCount * std::min(percent, 100U) + 99) / 100;
  // The reserve is what is split off, since a group is rounded up, and the remainder takes the
  // multiprocessors that fit in no group.
  CUdevResource reserved = {};
  CUdevResource rest = {};
  unsigned groups = 1;
  RETURN_IF_ERROR(
      CUDA_CALL(cuDevSmResourceSplitByCount, &reserved, &groups, &all, &rest, 0, count));
  if (groups == 0 || rest.type != CU_DEV_RESOURCE_TYPE_SM || rest.sm.smCount == 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "none of the ", all.sm.smCount, " multiprocessors would be left for other work"));
  }
  CUdevResourceDesc description = nullptr;
  RETURN_IF_ERROR(CUDA_CALL(cuDevResourceGenerateDesc, &description, &rest, 1));
  CUgreenCtx context = nullptr;
  RETURN_IF_ERROR(
      CUDA_CALL(cuGreenCtxCreate, &context, description, device, CU_GREEN_CTX_DEFAULT_STREAM));
  auto partition = std::make_unique<Partition>();
  partition->context_.reset(context);
  partition->multiprocessors_ = static_cast<int>(rest.sm.smCount);
  RETURN_IF_ERROR(partition->CreateStream(Priority::kNormal).status());
  return partition;
}

absl::StatusOr<Stream> Partition::CreateStream(Priority priority) const {
  ASSIGN_OR_RETURN(const int number, NumberOf(priority));
  CUstream stream = nullptr;
  RETURN_IF_ERROR(
      CUDA_CALL(cuGreenCtxStreamCreate, &stream, context_.get(), CU_STREAM_NON_BLOCKING, number));
  return Stream(stream);
}

}  // namespace shunter::cuda
