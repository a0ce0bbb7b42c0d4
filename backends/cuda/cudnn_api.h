// cuDNN's backend API: its functions, and an owner for its descriptors.
#pragma once

#include <cudnn_graph.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/shared_library.h"

#define SHUNTER_CUDNN_FUNCTIONS(X) \
  X(cudnnBackendCreateDescriptor)  \
  X(cudnnBackendDestroyDescriptor) \
  X(cudnnBackendExecute)           \
  X(cudnnBackendFinalize)          \
  X(cudnnBackendGetAttribute)      \
  X(cudnnBackendSetAttribute)      \
  X(cudnnCreate)                   \
  X(cudnnDestroy)                  \
  X(cudnnGetErrorString)           \
  X(cudnnGetLastErrorString)       \
  X(cudnnGetVersion)               \
  X(cudnnSetStream)

// Calls a cuDNN function and gives a status that names it.
#define CUDNN_CALL(function, ...) \
  ::shunter::cuda::CudnnStatus(::shunter::cuda::CudnnFunctions()->function(__VA_ARGS__), #function)

namespace shunter::cuda {

struct CudnnTable {
  SHUNTER_CUDNN_FUNCTIONS(SHUNTER_DECLARE_FUNCTION)
};

// Opens the library. Nothing else here may be used unless this succeeds.
const absl::StatusOr<CudnnTable>& CudnnFunctions();

absl::Status CudnnStatus(cudnnStatus_t result, const char* action);

// Copies share one descriptor, which keeps alive those that it was given. The first failure, its
// own or theirs, makes later calls do nothing, so only the end of a chain need be checked.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);

  const absl::Status& status() const { return state_->status; }
  cudnnBackendDescriptor_t get() const { return state_->handle; }

  Descriptor& SetArray(Name name, Type type, size_t count, const void* values);
  template <typename Value>
  Descriptor& Set(Name name, Type type, const Value& value) {
    return SetArray(name, type, 1, &value);
  }
  Descriptor& SetIntegers(Name name, std::span<const int64_t> values) {
    return SetArray(name, CUDNN_TYPE_INT64, values.size(), values.data());
  }
  Descriptor& Link(Name name, std::span<const Descriptor> others);
  Descriptor& Link(Name name, const Descriptor& other) { return Link(name, {&other, 1}); }
  Descriptor& Finalize();

  // Up to `most` values of an attribute; none if it cannot be read.
  template <typename Value>
  std::vector<Value> Get(Name name, Type type, size_t most) const {
    std::vector<Value> values(most);
    values.resize(Read(name, type, most, values.data()));
    return values;
  }
  std::vector<Descriptor> GetDescriptors(Name name, cudnnBackendDescriptorType_t type,
                                         size_t most) const;

 private:
  struct State {
    ~State();

    cudnnBackendDescriptor_t handle = nullptr;
    absl::Status status;
    std::vector<std::shared_ptr<State>> needs;
  };

  size_t Read(Name name, Type type, size_t most, void* values) const;

  std::shared_ptr<State> state_;
};

}  // namespace shunter::cuda
