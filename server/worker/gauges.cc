#include "server/worker/gauges.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <string>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/ipc/gpu_reading.h"
#include "proto/ipc/socket.h"

namespace shunter::worker {
namespace {

// The little of NVML's stable interface that is needed. Its header comes only with the toolkit.
class Nvml {
 public:
  // Looks where the CUDA backend looks for the driver.
  bool Open() {
    constexpr const char* kName = "libnvidia-ml.so.1";
    const char* folders = std::getenv("SHUNTER_CUDA_LIBRARY_PATH");
    for (auto folder : absl::StrSplit(folders != nullptr ? folders : "", ':', absl::SkipEmpty())) {
      if (library_ == nullptr)
        library_ = dlopen(absl::StrCat(folder, "/", kName).c_str(), RTLD_NOW);
    }
    if (library_ == nullptr) library_ = dlopen(kName, RTLD_NOW);
    return library_ != nullptr;
  }

  bool Start() const { return Call("nvmlInit_v2"); }

  ipc::GpuReading Read(const std::string& uuid) const {
    ipc::GpuReading reading;
    void* card = nullptr;
    if (!Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &card)) return reading;
    if (Percentages used; Call("nvmlDeviceGetUtilizationRates", card, &used)) {
      reading.utilization = used.gpu / 100.0;
    }
    if (Memory memory; Call("nvmlDeviceGetMemoryInfo", card, &memory)) {
      reading.memory_used_bytes = static_cast<double>(memory.used);
      reading.memory_total_bytes = static_cast<double>(memory.total);
    }
    if (unsigned milliwatts = 0; Call("nvmlDeviceGetPowerUsage", card, &milliwatts)) {
      reading.power_watts = milliwatts / 1000.0;
    }
    if (unsigned milliwatts = 0; Call("nvmlDeviceGetEnforcedPowerLimit", card, &milliwatts)) {
      reading.power_limit_watts = milliwatts / 1000.0;
    }
    if (uint64_t millijoules = 0; Call("nvmlDeviceGetTotalEnergyConsumption", card, &millijoules)) {
      reading.energy_joules = static_cast<double>(millijoules) / 1000;
    }
    constexpr int kDieSensor = 0;
    if (unsigned degrees = 0; Call("nvmlDeviceGetTemperature", card, kDieSensor, &degrees)) {
      reading.temperature_celsius = degrees;
    }
    return reading;
  }

 private:
  struct Percentages {
    unsigned gpu = 0;
    unsigned memory = 0;
  };
  struct Memory {
    uint64_t total = 0;
    uint64_t free = 0;
    uint64_t used = 0;
  };

  // Whether this release has the function, and it has succeeded.
  template <typename... Arguments>
  bool Call(const char* name, Arguments... arguments) const {
    auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    return function != nullptr && function(arguments...) == 0;
  }

  void* library_ = nullptr;
};

}  // namespace

int ServeGauges(int socket) {
  // So that a stuck driver cannot keep it alive without a front.
  std::thread([socket] {
    ipc::WaitForHangUp(socket);
    std::_Exit(EXIT_SUCCESS);
  }).detach();
  Nvml nvml;
  if (!nvml.Open()) return ipc::kNoGaugesStatus;
  if (!nvml.Start()) return EXIT_FAILURE;
  while (true) {
    const absl::StatusOr<ipc::Packet> uuid = ipc::ReceivePacket(socket, std::chrono::hours(1));
    if (absl::IsDeadlineExceeded(uuid.status())) continue;
    if (!uuid.ok()) return EXIT_SUCCESS;
    const ipc::GpuReading reading = nvml.Read(uuid->bytes);
    if (!ipc::SendPacket(socket, {reinterpret_cast<const char*>(&reading), sizeof(reading)}).ok()) {
      return EXIT_FAILURE;
    }
  }
}

}  // namespace shunter::worker
