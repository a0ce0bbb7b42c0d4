#include "backends/cuda/dispatch.h"

#include <cstring>
#include <type_traits>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

struct Parameter {
  bool is_buffer = false;
  size_t size = sizeof(CUdeviceptr);
  uint64_t bits = 0;
};

Parameter ParameterOf(const hal::Argument& argument) {
  return std::visit(
      []<typename Value>(const Value& value) {
        Parameter parameter{.is_buffer = std::is_same_v<Value, hal::BufferArgument>};
        if constexpr (std::is_arithmetic_v<Value>) {
          parameter.size = sizeof(value);
          std::memcpy(&parameter.bits, &value, sizeof(value));
        }
        return parameter;
      },
      argument);
}

class Dispatch final : public Operator {
 public:
  Dispatch(const Function& function, const Extent& grid, std::vector<Parameter> parameters)
      : function_(function), grid_(grid), parameters_(std::move(parameters)) {}

  absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr /*workspace*/,
                      const Target& target) const override {
    absl::InlinedVector<void*, 32> arguments;
    const CUdeviceptr* operand = operands.data();
    for (const Parameter& parameter : parameters_) {
      const void* value = &parameter.bits;
      if (parameter.is_buffer) value = operand++;
      arguments.push_back(const_cast<void*>(value));
    }
    return function_.Launch(grid_, arguments.data(), target);
  }

 private:
  Function function_;
  Extent grid_;
  std::vector<Parameter> parameters_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Operator>> MakeDispatch(const Kernel& kernel,
                                                       const hal::Dispatch& dispatch) {
  RETURN_IF_ERROR(kernel.CheckGrid(dispatch.grid));
  const std::vector<size_t>& sizes = kernel.parameter_sizes();
  if (dispatch.arguments.size() != sizes.size()) {
    return absl::InvalidArgumentError(absl::StrCat("kernel ", Quote(kernel.name()), " takes ",
                                                   sizes.size(), " arguments, but is given ",
                                                   dispatch.arguments.size()));
  }
  std::vector<Parameter> parameters;
  for (size_t index = 0; index < sizes.size(); ++index) {
    parameters.push_back(ParameterOf(dispatch.arguments[index]));
    if (parameters.back().size != sizes[index]) {
      return absl::InvalidArgumentError(absl::StrCat("kernel ", Quote(kernel.name()), " takes ",
                                                     sizes[index], " bytes as argument ", index,
                                                     ", but is given ", parameters.back().size));
    }
  }
  return std::make_shared<Dispatch>(kernel.function(), dispatch.grid, std::move(parameters));
}

}  // namespace shunter::cuda
