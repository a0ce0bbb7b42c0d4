#include "clients/cpp/direct_calls.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/cuda_driver.h"
#include "proto/ipc/module_reference.h"

namespace shunter::client::internal {
namespace {

constexpr uint64_t kSmallestBlock = 64 << 10;
constexpr uint64_t kMaxIdleBytes = 256 << 20;
constexpr size_t kMaxIdleBlocks = 64;
constexpr size_t kMaxResolutions = 4096;

std::string KeyOf(const Invocation& invocation, const std::string& device) {
  std::string key;
  const auto add = [&](std::span<const std::byte> bytes) {
    const size_t size = bytes.size();
    key.append(reinterpret_cast<const char*>(&size), sizeof(size));
    key.append(reinterpret_cast<const char*>(bytes.data()), size);
  };
  for (const std::string* text : {&invocation.module, &invocation.entry_point, &device}) {
    add(std::as_bytes(std::span(*text)));
  }
  for (const TensorView& input : invocation.inputs) {
    add(std::as_bytes(std::span(input.name)));
    add(std::as_bytes(std::span(&input.type, 1)));
    add(std::as_bytes(std::span(input.shape)));
  }
  return key;
}

bool HasState(const v1::Signature& signature) {
  return std::any_of(signature.outputs().begin(), signature.outputs().end(),
                     [](const v1::Parameter& output) { return output.state(); });
}

}  // namespace

absl::StatusOr<std::string> DeviceFor(const Invocation& invocation) {
  std::string device;
  if (invocation.sequence) {
    ASSIGN_OR_RETURN(device, Access::Of(*invocation.sequence)->device());
  }
  if (!invocation.device.empty()) return invocation.device;
  if (!device.empty() || invocation.attachments.empty()) return device;
  return Access::Of(invocation.attachments.front())->device;
}

absl::StatusOr<v1::InvokeRequest> Describe(const Invocation& invocation) {
  RETURN_IF_ERROR(CheckText({invocation.module, invocation.entry_point, invocation.device}));
  v1::InvokeRequest request;
  request.set_module(invocation.module);
  request.set_entry_point(invocation.entry_point);
  request.set_device(invocation.device);
  request.set_priority(invocation.priority);
  for (const TensorView& input : invocation.inputs) {
    RETURN_IF_ERROR(CheckText({input.name}));
    v1::Tensor& tensor = *request.add_inputs();
    tensor.set_name(input.name);
    tensor.set_type(static_cast<v1::DataType>(input.type));
    tensor.mutable_shape()->Add(input.shape.begin(), input.shape.end());
  }
  return request;
}

std::vector<Tensor> TakeOutputs(v1::InvokeResponse& response) {
  std::vector<Tensor> outputs;
  for (v1::Tensor& output : *response.mutable_outputs()) {
    outputs.push_back({output.name(),
                       static_cast<DataType>(output.type()),
                       {output.shape().begin(), output.shape().end()},
                       std::move(*output.mutable_data())});
  }
  return outputs;
}

absl::StatusOr<LocalSocket::Answer> ExportBuffer(Connection& connection, uint64_t handle,
                                                 const Patience& patience) {
  ASSIGN_OR_RETURN(LocalLink* const link, connection.RequireLocal());
  local::v1::Request request;
  request.set_export_buffer(handle);
  ASSIGN_OR_RETURN(LocalSocket::Answer answer, link->socket().Call(request, patience));
  if (answer.reply.memory().size() == 0 || answer.fds.size() == 1) return answer;
  return absl::ResourceExhaustedError("an fd did not arrive; too many files may be open");
}

absl::StatusOr<Mapped> MapBuffer(Connection& connection, uint64_t handle,
                                 const Patience& patience) {
  ASSIGN_OR_RETURN(const LocalSocket::Answer answer, ExportBuffer(connection, handle, patience));
  const local::v1::Memory& memory = answer.reply.memory();
  Mapped mapped;
  if (memory.kind() == local::v1::Memory::CUDA) {
    ASSIGN_OR_RETURN(mapped.cuda_device, cuda::FindDevice(memory.device_uuid()));
  } else if (memory.kind() == local::v1::Memory::VULKAN) {
    return absl::FailedPreconditionError(
        "the buffer is in a Vulkan card's memory, which only a Vulkan application can map; read "
        "and write it, or use a host buffer");
  } else if (memory.kind() != local::v1::Memory::HOST) {
    return absl::UnimplementedError("this client cannot map that kind of memory");
  }
  if (memory.size() == 0) return mapped;
  const int fd = answer.fds[0].get();
  if (mapped.cuda_device >= 0) {
    ASSIGN_OR_RETURN(mapped.memory, cuda::Map(mapped.cuda_device, fd, memory.size()));
  } else {
    ASSIGN_OR_RETURN(Mapping pages,
                     Mapping::Shared(fd, memory.size(), Mapping::Access::kReadWrite));
    const auto owner = std::make_shared<Mapping>(std::move(pages));
    mapped.memory = {owner, owner->bytes().data()};
  }
  return mapped;
}

void DirectCalls::Remember(const std::shared_ptr<Resource>& buffer) {
  const std::lock_guard lock(mutex_);
  mapped_[buffer->memory.get()] = buffer;
}

void DirectCalls::Forget(const std::byte* memory) {
  const std::lock_guard lock(mutex_);
  mapped_.erase(memory);
}

std::shared_ptr<Resource> DirectCalls::FindMapped(std::span<const std::byte> bytes) {
  std::unique_lock lock(mutex_);
  const auto after = mapped_.upper_bound(bytes.data());
  if (after == mapped_.begin()) return nullptr;
  std::shared_ptr<Resource> buffer = std::prev(after)->second.lock();
  lock.unlock();
  if (!buffer || buffer->released) return nullptr;
  const uint64_t offset = bytes.data() - buffer->memory.get();
  const bool within = offset < buffer->size && bytes.size() <= buffer->size - offset;
  return within && offset % kAlignment == 0 ? buffer : nullptr;
}

absl::StatusOr<std::shared_ptr<const Resolved>> DirectCalls::Resolve(const Invocation& invocation,
                                                                     const std::string& device,
                                                                     const Patience& patience) {
  return Recall(invocation, device, /*may_be_unsized=*/false, patience);
}

absl::StatusOr<std::shared_ptr<const Resolved>> DirectCalls::Recall(const Invocation& invocation,
                                                                    const std::string& device,
                                                                    bool may_be_unsized,
                                                                    const Patience& patience) {
  const auto check = [&](const Resolved& resolved) -> absl::Status {
    if (invocation.sequence)
      RETURN_IF_ERROR(Access::Of(*invocation.sequence)->CheckModule(resolved));
    return may_be_unsized ? absl::OkStatus() : resolved.unsized;
  };
  const std::string key = KeyOf(invocation, device);
  std::unique_lock lock(mutex_);
  const auto found = resolutions_.find(key);
  std::shared_ptr<const Resolved> resolved = found != resolutions_.end() ? found->second : nullptr;
  lock.unlock();
  // No call is failed on the word of a memory.
  if (resolved && check(*resolved).ok()) return resolved;
  ASSIGN_OR_RETURN(resolved, Ask(invocation, device, patience));
  lock.lock();
  // What is remembered of the module's other shapes and entry points may be as old.
  const auto old = resolutions_.find(key);
  const bool replaced = old != resolutions_.end() && old->second->id != resolved->id;
  if (replaced || resolutions_.size() >= kMaxResolutions) resolutions_.clear();
  resolutions_[key] = resolved;
  lock.unlock();
  RETURN_IF_ERROR(check(*resolved));
  return resolved;
}

absl::StatusOr<std::shared_ptr<const Resolved>> DirectCalls::Ask(const Invocation& invocation,
                                                                 const std::string& device,
                                                                 const Patience& patience) {
  ASSIGN_OR_RETURN(v1::InvokeRequest request, Describe(invocation));
  v1::GetModuleRequest question;
  question.set_module(invocation.module);
  ASSIGN_OR_RETURN(const v1::Module module,
                   connection_.channel().Unary(&Stub::AsyncGetModule, question, patience));
  const auto resolved = std::make_shared<Resolved>();
  resolved->id = module.id();
  resolved->same_module = ipc::WithPin(invocation.module, module.id());
  resolved->same_lengths =
      ipc::WithPin(invocation.module, ipc::PinOfLengths(module.entry_points()));

  request.set_module(resolved->same_module);
  request.set_device(device);
  auto response = connection_.channel().Unary(&Stub::AsyncResolve, request, patience);
  // Sizes that only a call can tell are an ONNX model's, which has no state.
  if (absl::IsFailedPrecondition(response.status()) && !device.starts_with("cuda") &&
      std::none_of(module.entry_points().begin(), module.entry_points().end(), HasState)) {
    resolved->unsized = response.status();
    return resolved;
  }
  RETURN_IF_ERROR(response.status());
  resolved->device = response->device();
  resolved->repeatable = response->repeatable();
  resolved->outputs = TakeOutputs(*response);
  RETURN_IF_ERROR(resolved->Annotate(module, invocation.entry_point));
  return resolved;
}

void DirectCalls::CheckResolution(const Invocation& invocation, std::span<const Tensor> outputs) {
  const std::lock_guard lock(mutex_);
  if (resolutions_.empty()) return;
  const auto found = resolutions_.find(KeyOf(invocation, invocation.device));
  if (found == resolutions_.end()) return;
  const Resolved& known = *found->second;
  if (!known.unsized.ok() || !known.lengths.empty() || !known.states.empty() ||
      std::ranges::equal(known.outputs, outputs, {}, &Tensor::shape, &Tensor::shape)) {
    return;
  }
  auto corrected = std::make_shared<Resolved>(known);
  corrected->unsized =
      absl::FailedPreconditionError("the model does not make the shapes that it declares");
  found->second = std::move(corrected);
}

void DirectCalls::ForgetResolutions() {
  replicas_.Forget();
  const std::lock_guard lock(mutex_);
  resolutions_.clear();
}

absl::StatusOr<DirectCalls::Placement> DirectCalls::Place(
    const Invocation& invocation, const Resolved& resolution, const std::string& device,
    std::span<const std::span<std::byte>> outputs, int cuda_device) {
  Placement placement = {.module = &resolution.same_module};
  // A GPU could read mapped host memory in place, but only at the speed of the bus.
  const bool reaches = cuda_device >= 0 || device.starts_with("cpu");
  const auto place = [&](const auto& tensor, std::span<std::byte> bytes, BoundTensors& bound,
                         auto& copies) -> absl::Status {
    if (const uint64_t size = BytesOf(tensor.type, tensor.shape); bytes.size() != size) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quote(tensor.name), " is given ", bytes.size(), " bytes, but takes ", size));
    }
    BoundTensor& binding =
        bound.emplace_back(BoundTensor{&tensor.name, 0, 0, tensor.type, tensor.shape});
    std::shared_ptr<Resource> buffer = reaches ? FindMapped(bytes) : nullptr;
    if (buffer && buffer->device == device && buffer->cuda_device == cuda_device) {
      binding.buffer = buffer->handle;
      binding.offset = bytes.data() - buffer->memory.get();
      placement.used.push_back(std::move(buffer));
    } else {
      binding.offset = placement.block_size;
      copies.push_back({bytes, binding.offset});
      placement.block_size += Padded(bytes.size());
    }
    return absl::OkStatus();
  };
  for (const TensorView& input : invocation.inputs) {
    const std::span bytes(const_cast<std::byte*>(input.data.data()), input.data.size());
    RETURN_IF_ERROR(place(input, bytes, placement.inputs, placement.copies_in));
  }
  if (outputs.size() != resolution.outputs.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the entry point has ",
                                                   resolution.outputs.size(), " outputs, but ",
                                                   outputs.size(), " are given"));
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    RETURN_IF_ERROR(
        place(resolution.outputs[index], outputs[index], placement.outputs, placement.copies_out));
  }
  for (const Attachment& attachment : invocation.attachments) {
    placement.used.push_back(Access::Of(attachment));
  }
  return placement;
}

absl::Status DirectCalls::Placement::BindStates(const std::shared_ptr<Connection>& connection,
                                                const Invocation& invocation,
                                                const Resolved& resolved, const std::string& device,
                                                const Patience& patience) {
  if (resolved.states.empty()) return absl::OkStatus();
  States fresh(/*has_queue=*/false);
  States& states = invocation.sequence ? *Access::Of(*invocation.sequence) : fresh;
  ASSIGN_OR_RETURN(const States::Bound bound, states.Bind(connection, resolved, device, patience));
  queue = bound.queue;
  outputs.insert(outputs.end(), bound.tensors.begin(), bound.tensors.end());
  used.insert(used.end(), bound.resources.begin(), bound.resources.end());
  return absl::OkStatus();
}

void DirectCalls::Placement::CopyIn(std::byte* block) const {
  for (const auto& [from, offset] : copies_in)
    std::copy_n(from.data(), from.size(), block + offset);
}

void DirectCalls::Placement::CopyOut(const std::byte* block) const {
  for (const auto& [to, offset] : copies_out) std::copy_n(block + offset, to.size(), to.data());
}

std::string& DirectCalls::Placement::Encode(const Invocation& invocation, uint64_t block) {
  for (BoundTensors* tensors : {&inputs, &outputs}) {
    for (BoundTensor& tensor : *tensors) {
      if (tensor.buffer == 0) tensor.buffer = block;
    }
  }
  ipc::Step step = {.header = {.queue = queue}};
  return EncodeCall(step, *module, invocation.entry_point, inputs, outputs, invocation.attachments,
                    {invocation.priority, deadline_microseconds});
}

absl::StatusOr<std::unique_ptr<DirectCalls::Block>> DirectCalls::TakeBlock(
    const std::string& device, uint64_t size, const Patience& patience) {
  ASSIGN_OR_RETURN(LocalLink* const link, connection_.RequireLocal());
  ASSIGN_OR_RETURN(const std::shared_ptr<Transport> ring, link->RingTo(device, patience));
  // Work that waits for room may in turn be waiting for what the caller does next.
  if (ring->Full()) return absl::ResourceExhaustedError("the ring is full");
  size = std::bit_ceil(std::max(size, kSmallestBlock));
  std::unique_lock lock(mutex_);
  // The same block each time if it can be, since graphs are cached by address.
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const auto& block) {
    return block->ring == ring && block->size == size;
  });
  if (found != idle_.rend()) {
    std::unique_ptr<Block> block = std::move(*found);
    idle_.erase(std::next(found).base());
    idle_bytes_ -= size;
    return block;
  }
  lock.unlock();
  ASSIGN_OR_RETURN(const UniqueFd memory, CreateSharedMemory("shunter-staging", size));
  ASSIGN_OR_RETURN(Mapping pages, Mapping::Shared(memory.get(), size, Mapping::Access::kReadWrite));
  const auto owner = std::make_shared<Mapping>(std::move(pages));
  ASSIGN_OR_RETURN(const uint64_t handle, connection_.ImportBuffer(device, memory.get(), size,
                                                                   /*staging=*/true, patience));
  return std::make_unique<Block>(connection_, ring, handle, size,
                                 std::shared_ptr<std::byte>(owner, owner->bytes().data()));
}

void DirectCalls::DropIdleBlocks() {
  // Declared first, so that they go after the lock is released.
  std::deque<std::unique_ptr<Block>> dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(idle_);
  idle_bytes_ = 0;
}

void DirectCalls::ReturnBlock(std::unique_ptr<Block> block) {
  if (block->size > kMaxIdleBytes) return;
  // Declared first, so that they go after the lock is released.
  std::vector<std::unique_ptr<Block>> dropped;
  const std::lock_guard lock(mutex_);
  idle_bytes_ += block->size;
  idle_.push_back(std::move(block));
  while (!idle_.empty() && (idle_bytes_ > kMaxIdleBytes || idle_.size() > kMaxIdleBlocks ||
                            idle_.front()->ring->ended())) {
    idle_bytes_ -= dropped.emplace_back(std::move(idle_.front()))->size;
    idle_.pop_front();
  }
}

}  // namespace shunter::client::internal
