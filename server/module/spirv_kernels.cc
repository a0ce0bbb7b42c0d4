#include "server/module/spirv_kernels.h"

#include <map>
#include <string>
#include <tuple>

#include "base/status.h"
#include "server/module/code.h"
#include "server/module/container.h"
#include "server/module/invalid.h"
#include "server/module/operands.h"
#include "server/module/spirv_file.h"
#include "server/module/spirv_signature.h"

namespace shunter::module {
namespace {

// For each kernel, those of its SPIR-V forms.
using Signatures = std::vector<std::vector<SpirvSignature>>;

std::string Describe(const std::vector<PushConstant>& constants) {
  std::string text;
  for (const auto& [offset, size, floating] : constants) {
    absl::StrAppend(&text, text.empty() ? "" : ", ", floating ? "f" : "i", size * 8, " at ",
                    offset);
  }
  return text.empty() ? "none" : Printable(text);
}

absl::Status CheckDispatch(const v1::Dispatch& dispatch, const SpirvSignature& signature) {
  uint32_t buffers = 0;
  std::vector<PushConstant> numbers;
  uint64_t end = 0;
  for (const v1::Argument& argument : dispatch.arguments()) {
    if (argument.has_read() && signature.written_bindings.contains(buffers)) {
      return Invalid("the code writes binding ", buffers, ", but the dispatch only reads ",
                     Quote(argument.read().buffer()));
    }
    if (argument.has_read() || argument.has_write() || argument.has_null()) {
      ++buffers;
      continue;
    }
    const uint32_t size = argument.has_i64() || argument.has_f64() ? 8 : 4;
    numbers.push_back({RoundUp(end, size), size, argument.has_f32() || argument.has_f64()});
    end = numbers.back().offset + size;
  }
  if (buffers < signature.interface.buffers) {
    return Invalid("the code uses binding ", signature.interface.buffers - 1,
                   ", but the dispatch's buffer count is ", buffers);
  }
  if (buffers > signature.declared_buffers) {
    return Invalid("the dispatch's buffer count is ", buffers, ", but the code has no binding ",
                   buffers - 1);
  }
  if (!signature.push_constants || *signature.push_constants == numbers) return absl::OkStatus();
  return Invalid("the code's push constants are ", Describe(*signature.push_constants),
                 ", but the dispatch gives ", Describe(numbers));
}

absl::StatusOr<Signatures> ReadSignatures(const Module& module) {
  // Many kernels may share one file, which is read once.
  std::map<std::tuple<uint64_t, uint64_t, std::string>, SpirvFile> files;
  const auto read = [&](const v1::Kernel& kernel,
                        const v1::Code& code) -> absl::StatusOr<SpirvSignature> {
    const auto [file, added] =
        files.try_emplace({code.data().offset(), code.data().size(), code.architecture()});
    if (added) {
      ASSIGN_OR_RETURN(file->second,
                       SpirvFile::Read(module.BytesOf(code.data()), code.architecture()));
    }
    return FindSignature(file->second, SymbolOf(kernel, code));
  };
  Signatures signatures;
  for (const v1::Kernel& kernel : module.manifest().kernels()) {
    std::vector<SpirvSignature>& forms = signatures.emplace_back();
    for (const v1::Code& code : kernel.code()) {
      if (code.format() != v1::Code::SPIRV) continue;
      absl::StatusOr<SpirvSignature> signature = read(kernel, code);
      RETURN_IF_ERROR(WithContext(signature.status(), "kernel " + Quote(kernel.name())));
      forms.push_back(*std::move(signature));
    }
  }
  return signatures;
}

absl::Status CheckProgram(const Module& module, const v1::Program& program,
                          const Signatures& signatures) {
  for (const ListedCommand& listed : ListCommands(program)) {
    const v1::Command& command = *listed.command;
    if (!command.has_dispatch()) continue;
    const std::string& kernel = command.dispatch().kernel();
    for (const SpirvSignature& signature : signatures[*module.FindKernel(kernel)]) {
      if (const absl::Status status = CheckDispatch(command.dispatch(), signature); !status.ok()) {
        return WithContext(status, listed.Label() + ": kernel " + Quote(kernel));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SpirvInterfaces> CheckSpirvKernels(const Module& module) {
  ASSIGN_OR_RETURN(Signatures signatures, ReadSignatures(module));
  for (const EntryPoint& entry_point : module.functions_and_entry_points()) {
    for (const v1::Program& program : entry_point.manifest().programs()) {
      if (!ListsTarget(program, "vulkan")) continue;
      RETURN_IF_ERROR(WithContext(CheckProgram(module, program, signatures), entry_point.label()));
    }
  }
  SpirvInterfaces interfaces;
  for (std::vector<SpirvSignature>& forms : signatures) {
    interfaces.emplace_back();
    for (SpirvSignature& form : forms) interfaces.back().push_back(std::move(form.interface));
  }
  return interfaces;
}

}  // namespace shunter::module
