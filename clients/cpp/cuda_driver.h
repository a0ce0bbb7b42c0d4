// The few calls that the client makes to the CUDA driver, which it opens at their first use. They
// are declared here so that building the client needs no CUDA toolkit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "shunter/client.h"

namespace shunter::client::internal::cuda {

// The number by which this process knows the GPU with that UUID, and the reverse.
absl::StatusOr<int> FindDevice(const std::string& uuid);
absl::StatusOr<std::string> UuidOf(int device);

// Maps exported memory into the device's primary context. Once the result is dropped, it stays
// mapped until all the work that the context then has is over: a kernel may still be using it.
absl::StatusOr<std::shared_ptr<std::byte>> Map(int device, int fd, uint64_t size);

// For a callback, whose own thread the object's destructor might wait for.
void DropElsewhere(std::shared_ptr<void> object);

// A stream, with its device's primary context made current on this thread while this lives.
class Stream {
 public:
  // Refuses a stream that is being captured into a graph.
  static absl::StatusOr<std::unique_ptr<Stream>> Enter(const CudaStream& stream);
  explicit Stream(void* handle) : handle_(handle) {}
  ~Stream();

  // Never used for another stream of this process.
  absl::StatusOr<uint64_t> Id() const;
  absl::Status Copy(std::byte* to, const std::byte* from, uint64_t size) const;

  // Calls `reached` from a thread of the driver's once the stream's earlier work is over, with its
  // error if it failed. It must make no CUDA call.
  absl::Status Then(std::function<void(const absl::Status&)> reached) const;

  // Holds up the stream's later work until the result has been called, once, from any thread.
  absl::StatusOr<std::function<void()>> Hold() const;

 private:
  void* handle_;
};

}  // namespace shunter::client::internal::cuda
