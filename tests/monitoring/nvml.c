// Passes for NVML. It knows one card, which is the stand-in for CUDA's, and gives no temperature.
// $STAND_IN_NVML may be "hang" or "crash".
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kSuccess = 0, kUninitialised = 1, kNotSupported = 3, kNotFound = 6 };

static int started;

int nvmlInit_v2(void) {
  started = 1;
  return kSuccess;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, void** card) {
  const char* fault = getenv("STAND_IN_NVML");
  if (fault != NULL && strcmp(fault, "crash") == 0) _exit(1);
  while (fault != NULL) pause();
  if (!started) return kUninitialised;
  *card = &started;
  return strcmp(uuid, "GPU-00000000-0000-0000-0000-000000000000") == 0 ? kSuccess : kNotFound;
}

int nvmlDeviceGetUtilizationRates(void* card, unsigned percent[2]) {
  percent[0] = 75;
  percent[1] = 10;
  return card == &started ? kSuccess : kNotFound;
}

int nvmlDeviceGetMemoryInfo(void* card, unsigned long long total_free_used[3]) {
  total_free_used[0] = 8ULL << 30;
  total_free_used[1] = 5ULL << 30;
  total_free_used[2] = 3ULL << 30;
  return kSuccess;
}

int nvmlDeviceGetPowerUsage(void* card, unsigned* milliwatts) {
  *milliwatts = 250500;
  return kSuccess;
}

int nvmlDeviceGetEnforcedPowerLimit(void* card, unsigned* milliwatts) {
  *milliwatts = 700000;
  return kSuccess;
}

int nvmlDeviceGetTotalEnergyConsumption(void* card, unsigned long long* millijoules) {
  *millijoules = 5000000000000ULL;
  return kSuccess;
}

int nvmlDeviceGetTemperature(void* card, int sensor, unsigned* degrees) { return kNotSupported; }
