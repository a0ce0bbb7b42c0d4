#include "backends/cuda/byte_mover.h"

#include <algorithm>

#include "backends/cuda/memory.h"
#include "base/status.h"
#include "kernels/cuda/sources.h"

namespace shunter::cuda {
namespace {

constexpr uint32_t kMoveThreads = 256;
constexpr uint64_t kBytesPerThread = 16;
constexpr uint64_t kMostMoveBlocks = 1 << 16;

class ByteOperator final : public Operator {
 public:
  ByteOperator(const ByteMover& mover, uint64_t size, uint8_t byte)
      : mover_(mover), size_(size), byte_(byte) {}

  absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr /*workspace*/,
                      const Target& target) const override {
    return mover_.Move(operands[0], operands.size() > 1 ? operands[1] : 0, size_, byte_, target);
  }

 private:
  const ByteMover& mover_;
  uint64_t size_;
  uint8_t byte_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ByteMover>> ByteMover::Create(const Card& card) {
  auto mover = std::make_unique<ByteMover>();
  ASSIGN_OR_RETURN(mover->module_, LoadModule(KernelText("move_bytes.ptx")));
  ASSIGN_OR_RETURN(mover->function_.handle, FindFunction(card, mover->module_.get(), "move_bytes"));
  mover->function_.block = {kMoveThreads, 1, 1};
  return mover;
}

absl::Status ByteMover::Move(CUdeviceptr to, CUdeviceptr from, uint64_t size, uint8_t byte,
                             const Target& target) const {
  const uint32_t blocks =
      std::clamp<uint64_t>(DivideUp(size, kMoveThreads * kBytesPerThread), 1, kMostMoveBlocks);
  const uint32_t pattern = byte * 0x01010101U;
  return function_.Call({blocks, 1, 1}, target, to, from, size, pattern);
}

std::shared_ptr<Operator> ByteMover::MakeCopy(uint64_t size) const {
  return std::make_shared<ByteOperator>(*this, size, 0);
}

std::shared_ptr<Operator> ByteMover::MakeFill(uint64_t size, uint8_t byte) const {
  return std::make_shared<ByteOperator>(*this, size, byte);
}

}  // namespace shunter::cuda
