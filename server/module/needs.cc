#include "server/module/needs.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/code.h"
#include "server/module/operands.h"
#include "server/module/spirv_kernels.h"

namespace shunter::module {
namespace {

hal::KernelSource SourceOf(const Module& module, const v1::Kernel& kernel,
                           std::string_view target) {
  using Format = hal::KernelCode::Format;
  hal::KernelSource source = {.name = kernel.name()};
  for (const v1::Code& code : kernel.code()) {
    if (TargetOf(code) != target) continue;
    hal::KernelCode form = {.architecture = code.architecture(),
                            .bytes = module.BytesOf(code.data()),
                            .symbol = SymbolOf(kernel, code),
                            .shared_bytes = code.shared_bytes(),
                            .cooperative = code.cooperative(),
                            .programmatic_launch = code.programmatic_launch()};
    if (code.format() == v1::Code::CUBIN) form.format = Format::kCubin;
    if (code.format() == v1::Code::PTX) form.format = Format::kPtx;
    if (code.format() == v1::Code::SPIRV) form.format = Format::kSpirv;
    std::ranges::copy(code.block(), form.block.begin());
    std::ranges::copy(code.cluster(), form.cluster.begin());
    source.code.push_back(std::move(form));
  }
  return source;
}

hal::ModelSource SourceOf(const Module& module, const EntryPoint& entry_point) {
  const auto bytes_of = [&](const std::string& weight) {
    const int index = static_cast<int>(*module.FindWeight(weight));
    return module.BytesOf(module.manifest().weights(index).data());
  };
  const v1::Onnx& onnx = entry_point.manifest().onnx();
  hal::ModelSource source = {entry_point.label(), bytes_of(onnx.weight())};
  for (const v1::Onnx::ExternalData& file : onnx.external_data()) {
    source.external_data.emplace_back(file.location(), bytes_of(file.weight()));
  }
  return source;
}

absl::Status AddNeeds(const Module& module, const v1::Command& command,
                      const hal::DeviceInfo& device, Needs& needs) {
  if ((command.has_convolution() && !device.capabilities.convolution) ||
      (command.has_attention() && !device.capabilities.attention)) {
    return absl::FailedPreconditionError(
        absl::StrCat("a ", device.target, " device cannot run ",
                     command.has_attention() ? "attention" : "convolution", " commands"));
  }
  if (const auto type = static_cast<DataType>(command.gemm().out().type());
      (SizeOf(type) == 2 && !device.capabilities.gemm_16_bit) ||
      (type == DataType::kF64 && !device.capabilities.gemm_f64)) {
    return absl::FailedPreconditionError(
        absl::StrCat(device.description, " cannot run a gemm of ", NameOf(type)));
  }
  if (command.has_dispatch()) {
    const int index = static_cast<int>(*module.FindKernel(command.dispatch().kernel()));
    if (!needs.kernels[index]) {
      needs.kernels[index] = SourceOf(module, module.manifest().kernels(index), device.target);
    }
  }
  if (const std::string& plugin = command.host_call().plugin(); !plugin.empty()) {
    const int index = static_cast<int>(*module.FindKernel(plugin));
    needs.plugins[plugin] = SourceOf(module, module.manifest().kernels(index), "cpu");
  }
  for (const Operand& operand : OperandsOf(command)) {
    if (const std::optional<uint32_t> index = module.FindWeight(operand.buffer())) {
      needs.weights[*index] =
          module.BytesOf(module.manifest().weights(static_cast<int>(*index)).data());
    }
  }
  return absl::OkStatus();
}

absl::Status AddSpirvInterfaces(const Module& module, Needs& needs) {
  ASSIGN_OR_RETURN(SpirvInterfaces interfaces, CheckSpirvKernels(module));
  for (size_t kernel = 0; kernel < needs.kernels.size(); ++kernel) {
    if (!needs.kernels[kernel]) continue;
    for (size_t form = 0; form < interfaces[kernel].size(); ++form) {
      needs.kernels[kernel]->code[form].spirv = std::move(interfaces[kernel][form]);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Needs> ListNeeds(const Module& module, const hal::DeviceInfo& device) {
  if (!module.RunsOn(device.target, device.capabilities.onnx)) {
    if (module.has_onnx()) return absl::FailedPreconditionError(kNoOnnxHere);
    return absl::FailedPreconditionError(
        absl::StrCat("module ", Quote(module.manifest().name()), " has no program for ",
                     device.target, "; it was made for ", absl::StrJoin(module.targets(), ", ")));
  }
  Needs needs;
  needs.kernels.resize(module.manifest().kernels_size());
  needs.weights.resize(module.manifest().weights_size());
  for (const EntryPoint& entry_point : module.functions_and_entry_points()) {
    if (entry_point.onnx() && device.capabilities.onnx) {
      needs.models.emplace_back(&entry_point, SourceOf(module, entry_point));
    }
    for (const v1::Program& program : entry_point.manifest().programs()) {
      if (!ListsTarget(program, device.target)) continue;
      for (const ListedCommand& listed : ListCommands(program)) {
        const v1::Command& command = *listed.command;
        if (const absl::Status status = AddNeeds(module, command, device, needs); !status.ok()) {
          return WithContext(status, entry_point.label() + ": " + listed.Label());
        }
      }
    }
  }
  if (device.target == "vulkan") RETURN_IF_ERROR(AddSpirvInterfaces(module, needs));
  return needs;
}

}  // namespace shunter::module
