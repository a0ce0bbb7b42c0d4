#include "clients/cpp/cuda_driver.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/task_runner.h"
#include "clients/cpp/fork.h"

namespace shunter::client::internal::cuda {
namespace {

// Values and layouts from cuda.h, which are part of the driver's ABI.
constexpr int kPosixFileDescriptor = 1;
constexpr unsigned kPortableAndMapped = 3;
constexpr unsigned kWaitGreaterOrEqual = 0;
struct AccessDescription {
  int location_type = 1;
  int device = 0;
  int read_write = 3;
};

constexpr size_t kWordsPerPage = 1024;

void* Library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return library;
}

// The arguments must have the types that the function takes, or at least their sizes.
template <typename... Arguments>
absl::Status Invoke(void* function, const char* name, Arguments... arguments) {
  if (function == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("this process has no CUDA driver with ", name, " (libcuda.so.1)"));
  }
  const int result = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (result == 0) return absl::OkStatus();
  const char* text = "unknown error";
  reinterpret_cast<int (*)(int, const char**)>(dlsym(Library(), "cuGetErrorString"))(result, &text);
  return absl::InternalError(absl::StrCat(name, ": ", text != nullptr ? text : "unknown error"));
}

#define DRIVER_CALL(name, ...)                                                       \
  Invoke(                                                                            \
      [] {                                                                           \
        static void* const function = Library() ? dlsym(Library(), #name) : nullptr; \
        return function;                                                             \
      }(),                                                                           \
      #name __VA_OPT__(, ) __VA_ARGS__)

// A word in pinned memory that streams wait on. Its value only rises, so it can serve the next wait
// as soon as it has been raised.
struct Word {
  std::atomic<uint32_t>* host = nullptr;
  uint64_t address = 0;
};

// What lasts as long as the process: the driver may shut down before any destructor would run.
struct Process {
  std::mutex mutex;
  std::map<int, void*> contexts;
  std::vector<Word> free_words;
  // By GPU, the addresses and sizes that are to be unmapped. Only `unmapper` uses it.
  std::map<int, std::vector<std::pair<uint64_t, uint64_t>>> unused;
  TaskRunner unmapper;
  TaskRunner dropper;
};

Process& GetProcess() {
  static Process& process = *std::make_unique<Process>().release();
  return process;
}

absl::Status Initialise() {
  static const absl::Status status = DRIVER_CALL(cuInit, 0U);
  return status.ok() ? status : absl::FailedPreconditionError(status.message());
}

absl::Status PushContext(int device) {
  RETURN_IF_ERROR(Initialise());
  Process& process = GetProcess();
  std::unique_lock lock(process.mutex);
  void* context = process.contexts[device];
  lock.unlock();
  if (context == nullptr) {
    RETURN_IF_ERROR(DRIVER_CALL(cuDevicePrimaryCtxRetain, &context, device));
    lock.lock();
    process.contexts[device] = context;
  }
  return DRIVER_CALL(cuCtxPushCurrent_v2, context);
}

void PopContext() {
  void* context = nullptr;
  DRIVER_CALL(cuCtxPopCurrent_v2, &context).IgnoreError();
}

void Unmap(int device, uint64_t address, uint64_t size) {
  auto& unused = GetProcess().unused[device];
  unused.emplace_back(address, size);
  if (!PushContext(device).ok()) return;
  // It fails while a stream is being captured. Kernels may still use the memory, so it then stays
  // until the next time.
  if (DRIVER_CALL(cuCtxSynchronize).ok()) {
    for (const auto& [start, length] : std::exchange(unused, {})) {
      DRIVER_CALL(cuMemUnmap, start, length).IgnoreError();
      DRIVER_CALL(cuMemAddressFree, start, length).IgnoreError();
    }
  }
  PopContext();
}

absl::StatusOr<Word> TakeWord() {
  Process& process = GetProcess();
  std::unique_lock lock(process.mutex);
  if (process.free_words.empty()) {
    lock.unlock();
    std::atomic<uint32_t>* page = nullptr;
    uint64_t address = 0;
    RETURN_IF_ERROR(
        DRIVER_CALL(cuMemHostAlloc, &page, kWordsPerPage * sizeof(*page), kPortableAndMapped));
    RETURN_IF_ERROR(DRIVER_CALL(cuMemHostGetDevicePointer_v2, &address, page, 0U));
    lock.lock();
    for (size_t index = 0; index < kWordsPerPage; ++index) {
      page[index] = 0;
      process.free_words.push_back({&page[index], address + index * sizeof(*page)});
    }
  }
  const Word word = process.free_words.back();
  process.free_words.pop_back();
  return word;
}

}  // namespace

void DropElsewhere(std::shared_ptr<void> object) {
  GetProcess().dropper.Post([object = std::move(object)] {});
}

absl::StatusOr<std::string> UuidOf(int device) {
  RETURN_IF_ERROR(Initialise());
  std::array<char, 16> bytes = {};
  RETURN_IF_ERROR(DRIVER_CALL(cuDeviceGetUuid_v2, bytes.data(), device));
  std::string text = absl::BytesToHexString({bytes.data(), bytes.size()});
  for (const size_t position : {20, 16, 12, 8}) text.insert(position, "-");
  return "GPU-" + text;
}

absl::StatusOr<int> FindDevice(const std::string& uuid) {
  RETURN_IF_ERROR(Initialise());
  int count = 0;
  RETURN_IF_ERROR(DRIVER_CALL(cuDeviceGetCount, &count));
  for (int device = 0; device < count; ++device) {
    if (UuidOf(device).value_or("") == uuid) return device;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("this process cannot see ", Quote(uuid), " (see CUDA_VISIBLE_DEVICES)"));
}

absl::StatusOr<std::shared_ptr<std::byte>> Map(int device, int fd, uint64_t size) {
  RETURN_IF_ERROR(PushContext(device));
  const absl::Cleanup pop = PopContext;
  uint64_t handle = 0;
  RETURN_IF_ERROR(
      DRIVER_CALL(cuMemImportFromShareableHandle, &handle, intptr_t{fd}, kPosixFileDescriptor));
  const absl::Cleanup release = [handle] { DRIVER_CALL(cuMemRelease, handle).IgnoreError(); };
  constexpr uint64_t kZero = 0;
  uint64_t address = 0;
  RETURN_IF_ERROR(DRIVER_CALL(cuMemAddressReserve, &address, size, kZero, kZero, kZero));
  std::shared_ptr<std::byte> mapping(reinterpret_cast<std::byte*>(address), [=](std::byte*) {
    if (!Forked()) GetProcess().unmapper.Post([=] { Unmap(device, address, size); });
  });
  RETURN_IF_ERROR(DRIVER_CALL(cuMemMap, address, size, kZero, handle, kZero));
  const AccessDescription access = {.device = device};
  RETURN_IF_ERROR(DRIVER_CALL(cuMemSetAccess, address, size, &access, size_t{1}));
  return mapping;
}

absl::StatusOr<std::unique_ptr<Stream>> Stream::Enter(const CudaStream& stream) {
  RETURN_IF_ERROR(PushContext(stream.device));
  auto entered = std::make_unique<Stream>(stream.handle);
  int capturing = 0;
  RETURN_IF_ERROR(DRIVER_CALL(cuStreamIsCapturing, stream.handle, &capturing));
  if (capturing == 0) return entered;
  return absl::FailedPreconditionError("the daemon's work cannot be captured into a CUDA graph");
}

Stream::~Stream() { PopContext(); }

absl::StatusOr<uint64_t> Stream::Id() const {
  uint64_t id = 0;
  RETURN_IF_ERROR(DRIVER_CALL(cuStreamGetId, handle_, &id));
  return id;
}

absl::Status Stream::Copy(std::byte* to, const std::byte* from, uint64_t size) const {
  return size == 0 ? absl::OkStatus() : DRIVER_CALL(cuMemcpyAsync, to, from, size, handle_);
}

// Unlike a host function, a callback is called even after a fault.
absl::Status Stream::Then(std::function<void(const absl::Status&)> reached) const {
  using Reached = decltype(reached);
  auto owned = std::make_unique<Reached>(std::move(reached));
  void (*const call)(void*, int, void*) = [](void*, int result, void* data) {
    const std::unique_ptr<Reached> function(static_cast<Reached*>(data));
    (*function)(result == 0 ? absl::OkStatus()
                            : absl::AbortedError(absl::StrCat(
                                  "the client's CUDA stream failed with error ", result)));
  };
  RETURN_IF_ERROR(DRIVER_CALL(cuStreamAddCallback, handle_, call, owned.get(), 0U));
  std::ignore = owned.release();
  return absl::OkStatus();
}

absl::StatusOr<std::function<void()>> Stream::Hold() const {
  ASSIGN_OR_RETURN(const Word word, TakeWord());
  const uint32_t target = *word.host + 1;
  const auto let_go = [word, target] {
    *word.host = target;
    const std::lock_guard lock(GetProcess().mutex);
    GetProcess().free_words.push_back(word);
  };
  const absl::Status status =
      DRIVER_CALL(cuStreamWaitValue32_v2, handle_, word.address, target, kWaitGreaterOrEqual);
  if (status.ok()) return let_go;
  let_go();
  return status;
}

}  // namespace shunter::client::internal::cuda
