#include "backends/cuda/context.h"

#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "backends/cuda/log.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// As nvidia-smi prints it.
std::string FormatUuid(const CUuuid& uuid) {
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (size_t position : {20, 16, 12, 8}) text.insert(position, "-");
  return "GPU-" + text;
}

int NumaNodeOf(CUdevice device) {
  std::array<char, 32> bus = {};
  if (Cu().cuDeviceGetPCIBusId(bus.data(), bus.size(), device) != CUDA_SUCCESS) return -1;
  std::ifstream file("/sys/bus/pci/devices/" + absl::AsciiStrToLower(bus.data()) + "/numa_node");
  int node = -1;
  return file >> node ? node : -1;
}

absl::StatusOr<Card> DescribeCard(uint32_t index) {
  Card card;
  absl::Status status = CUDA_CALL(cuDeviceGet, &card.device, static_cast<int>(index));
  RETURN_IF_ERROR(status);
  const auto read = [&](int attribute) {
    int value = 0;
    status.Update(CUDA_CALL(cuDeviceGetAttribute, &value,
                            static_cast<CUdevice_attribute>(attribute), card.device));
    return value;
  };
  card.architecture = 10 * read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  card.multiprocessors = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  card.shared_bytes = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  card.cache_bytes = read(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  for (int axis = 0; axis < 3; ++axis) {
    card.max_grid[axis] = read(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis);
    card.max_block[axis] = read(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis);
  }
  std::array<char, 256> name = {};
  CUuuid uuid = {};
  status.Update(CUDA_CALL(cuDeviceGetName, name.data(), name.size(), card.device));
  status.Update(CUDA_CALL(cuDeviceGetUuid, &uuid, card.device));
  status.Update(CUDA_CALL(cuDeviceTotalMem, &card.memory_bytes, card.device));
  RETURN_IF_ERROR(status);
  card.name = name.data();
  card.uuid = FormatUuid(uuid);
  card.numa_node = NumaNodeOf(card.device);
  return card;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Context>> Context::Open(uint32_t index, uint32_t reserved_percent) {
  RETURN_IF_ERROR(LoadDriver());
  int count = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGetCount, &count));
  if (index >= static_cast<uint32_t>(count)) {
    return absl::NotFoundError(
        absl::StrCat("there is no cuda:", index, "; the number of visible GPUs is ", count));
  }
  auto context = std::make_unique<Context>();
  ASSIGN_OR_RETURN(context->card_, DescribeCard(index));
  RETURN_IF_ERROR(CUDA_CALL(cuDevicePrimaryCtxRetain, &context->context_, context->card_.device));
  context->Bind();
  ASSIGN_OR_RETURN(context->idle_, CreateStream());
  if (reserved_percent == 0) return context;
  auto partition = Partition::Create(context->card_.device, reserved_percent);
  if (partition.ok()) {
    context->unreserved_ = *std::move(partition);
    context->card_.multiprocessors = context->unreserved_->multiprocessors();
  } else {
    LogWarning(absl::StrCat("running with no multiprocessors reserved, since ", reserved_percent,
                            "% cannot be: ", partition.status().message()));
  }
  return context;
}

Context::~Context() {
  if (context_ == nullptr) return;
  idle_.reset();
  unreserved_.reset();
  Cu().cuDevicePrimaryCtxRelease(card_.device);
}

void Context::Lose(const absl::Status& cause) {
  std::call_once(losing_, [&] {
    cause_ = absl::InternalError(absl::StrCat("the GPU is lost: ", cause.message()));
    lost_.store(true, std::memory_order_release);
  });
}

void Context::Probe() {
  const CUresult result = Cu().cuStreamQuery(idle_.get());
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) {
    Lose(DriverStatus(result, "a kernel failed"));
  }
}

}  // namespace shunter::cuda
