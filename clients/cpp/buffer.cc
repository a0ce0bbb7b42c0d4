#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/direct_calls.h"
#include "clients/cpp/fork.h"
#include "shunter/client.h"

namespace shunter::client {
namespace {

using internal::RequestFor;

// The daemon would notice only at the chunk that overruns, with the earlier ones already written.
absl::Status CheckRange(uint64_t offset, uint64_t size, uint64_t buffer_size) {
  if (offset <= buffer_size && size <= buffer_size - offset) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat(size, " bytes at offset ", offset,
                                            " do not fit in a buffer of ", buffer_size, " bytes"));
}

absl::Status CheckNotPooled(const internal::Resource& buffer) {
  if (!buffer.pooled) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "a pooled buffer's memory may move, so it cannot be mapped or exported; read and write it, "
      "or copy it to an ordinary buffer");
}

// Reports a failed allocation once, since the buffer may have had memory before it, and keeps that.
absl::Status AwaitAllocation(internal::Resource& buffer, const Patience& patience) {
  std::unique_lock lock(buffer.allocation_mutex);
  const auto transport = buffer.allocation_transport;
  const auto allocation = buffer.allocation;
  lock.unlock();
  if (!allocation) return absl::OkStatus();
  const absl::Status status = transport->Wait(*allocation, patience);
  lock.lock();
  if (allocation->done && buffer.allocation == allocation) buffer.allocation = nullptr;
  return WithContext(status, "the buffer's allocation");
}

}  // namespace

const std::string& Buffer::device() const { return resource().device; }

uint64_t Buffer::size() const { return resource().size; }

absl::Status Buffer::Write(std::span<const std::byte> from, uint64_t offset,
                           const Patience& patience) const {
  RETURN_IF_ERROR(CheckRange(offset, from.size(), size()));
  RETURN_IF_ERROR(internal::CheckNotForked());
  RETURN_IF_ERROR(AwaitAllocation(resource(), patience));
  // It is only read.
  const std::span host(const_cast<std::byte*>(from.data()), from.size());
  if (auto done =
          resource().connection->direct().Transfer(resource(), offset, host, true, patience))
    return *done;
  auto request = RequestFor<v1::UploadRequest>(resource());
  request.set_buffer(resource().handle);
  request.set_offset(offset);

  internal::Channel& channel = resource().connection->channel();
  internal::Rpc rpc(channel, patience);
  v1::UploadResponse response;
  const auto stream = channel.stub().AsyncUpload(rpc.context(), &response, rpc.queue(), rpc.tag());
  for (bool open = rpc.Await(); open; request.Clear()) {
    const size_t size = std::min(from.size(), internal::kChunkBytes);
    request.mutable_data()->assign(reinterpret_cast<const char*>(from.data()), size);
    from = from.subspan(size);
    stream->Write(request,
                  from.empty() ? grpc::WriteOptions().set_last_message() : grpc::WriteOptions(),
                  rpc.tag());
    open = rpc.Await() && !from.empty();
  }
  return rpc.Finish(*stream);
}

absl::Status Buffer::Read(std::span<std::byte> to, uint64_t offset,
                          const Patience& patience) const {
  RETURN_IF_ERROR(CheckRange(offset, to.size(), size()));
  RETURN_IF_ERROR(internal::CheckNotForked());
  RETURN_IF_ERROR(AwaitAllocation(resource(), patience));
  if (auto done = resource().connection->direct().Transfer(resource(), offset, to, false, patience))
    return *done;
  auto request = RequestFor<v1::DownloadRequest>(resource());
  request.set_buffer(resource().handle);
  request.set_offset(offset);
  request.set_size(to.size());

  internal::Channel& channel = resource().connection->channel();
  internal::Rpc rpc(channel, patience);
  const auto stream = channel.stub().AsyncDownload(rpc.context(), request, rpc.queue(), rpc.tag());
  uint64_t received = 0;
  v1::DownloadResponse response;
  const auto next = [&] {
    stream->Read(&response, rpc.tag());
    return rpc.Await();
  };
  for (bool open = rpc.Await() && next(); open; open = next()) {
    const std::string& data = response.data();
    if (received + data.size() <= to.size() && !data.empty()) {
      std::memcpy(&to[received], data.data(), data.size());
    }
    received += data.size();
  }
  RETURN_IF_ERROR(rpc.Finish(*stream));
  if (received == to.size()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("asked for ", to.size(), " bytes and got ", received));
}

absl::Status Buffer::Trust(const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  auto request = RequestFor<v1::TrustBufferRequest>(resource());
  request.set_buffer(resource().handle);
  return resource()
      .connection->channel()
      .Unary(&internal::Stub::AsyncTrustBuffer, request, patience)
      .status();
}

absl::StatusOr<MappedMemory> Buffer::Map(const Patience& patience) const {
  internal::Resource& buffer = resource();
  RETURN_IF_ERROR(internal::CheckNotForked());
  RETURN_IF_ERROR(CheckNotPooled(buffer));
  ASSIGN_OR_RETURN(const internal::TimedLock lock, internal::LockPatiently(buffer.mutex, patience));
  if (!buffer.memory) {
    ASSIGN_OR_RETURN(const internal::Mapped mapped,
                     MapBuffer(*buffer.connection, buffer.handle, patience));
    buffer.memory = mapped.memory;
    buffer.cuda_device = mapped.cuda_device;
    if (buffer.memory) buffer.connection->direct().Remember(internal::Access::Of(*this));
  }
  return MappedMemory{{buffer.memory.get(), buffer.size}, buffer.cuda_device};
}

absl::StatusOr<ExportedMemory> Buffer::Export(const Patience& patience) const {
  RETURN_IF_ERROR(CheckNotPooled(resource()));
  ASSIGN_OR_RETURN(auto answer, ExportBuffer(*resource().connection, resource().handle, patience));
  const local::v1::Memory& memory = answer.reply.memory();
  if (answer.fds.empty()) return absl::FailedPreconditionError("an empty buffer has no fd");
  return ExportedMemory{answer.fds[0].release(), memory.size(),
                        memory.kind() == local::v1::Memory::HOST ? "" : memory.device_uuid(),
                        memory.vulkan().driver().driver_uuid(), memory.vulkan().memory_type()};
}

}  // namespace shunter::client
