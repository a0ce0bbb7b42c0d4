#include "clients/python/native/dlpack.h"

namespace shunter::python {
namespace {

// The layouts of DLPack 1.0. Debian's dlpack.h is older, and lacks the versioned form, without
// which NumPy makes an array read-only.
constexpr int32_t kCpu = 1;
constexpr int32_t kCuda = 2;

struct DlTensor {
  void* data;
  int32_t device_type, device;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char* kName = "dltensor";
  DlTensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  uint32_t major = 1, minor = 0;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DlTensor tensor;
};

template <typename Managed>
struct Lease {
  client::Buffer buffer;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  Managed managed = {};
};

// The deleter touches nothing of Python's, so it may be called from any thread, at any time.
template <typename Managed>
Object Wrap(const client::Buffer& buffer, DlTensor tensor, std::vector<int64_t> shape) {
  auto lease = std::make_unique<Lease<Managed>>(buffer, std::move(shape));
  lease->strides.assign(tensor.rank, 1);
  for (int32_t axis = tensor.rank - 1; axis > 0; --axis) {
    lease->strides[axis - 1] = lease->strides[axis] * std::max<int64_t>(lease->shape[axis], 1);
  }
  tensor.shape = lease->shape.data();
  tensor.strides = lease->strides.data();
  lease->managed.tensor = tensor;
  lease->managed.context = lease.get();
  lease->managed.deleter = [](Managed* managed) {
    std::default_delete<Lease<Managed>>()(static_cast<Lease<Managed>*>(managed->context));
  };
  // A consumer renames the capsule, and then calls the deleter itself.
  Object capsule = Own(PyCapsule_New(&lease->managed, Managed::kName, [](PyObject* dying) {
    if (PyCapsule_IsValid(dying, Managed::kName) == 0) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(dying, Managed::kName));
    managed->deleter(managed);
  }));
  std::ignore = lease.release();
  return capsule;
}

}  // namespace

Object ToDlpack(const client::Buffer& buffer, const client::MappedMemory& memory, uint64_t offset,
                std::tuple<uint8_t, uint8_t> type, std::vector<int64_t> shape, bool versioned) {
  const DlTensor tensor = {.data = memory.bytes.data() + offset,
                           .device_type = memory.cuda_device < 0 ? kCpu : kCuda,
                           .device = std::max(memory.cuda_device, 0),
                           .rank = static_cast<int32_t>(shape.size()),
                           .code = std::get<0>(type),
                           .bits = std::get<1>(type),
                           .lanes = 1};
  return versioned ? Wrap<Versioned>(buffer, tensor, std::move(shape))
                   : Wrap<Legacy>(buffer, tensor, std::move(shape));
}

Object DescribeDlpack(PyObject* capsule) {
  const auto* managed = static_cast<const Legacy*>(PyCapsule_GetPointer(capsule, Legacy::kName));
  if (managed == nullptr) throw Raised{};
  const DlTensor& tensor = managed->tensor;
  const auto axes = [&](const int64_t* values) {
    return values != nullptr ? std::vector(values, values + tensor.rank) : std::vector<int64_t>();
  };
  return Tuple(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset, tensor.code,
               tensor.bits * tensor.lanes, axes(tensor.shape), axes(tensor.strides));
}

}  // namespace shunter::python
