#include "server/module/tool/pack.h"

#include <fcntl.h>

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/status.h"
#include "server/module/code.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"
#include "server/module/spirv_kernels.h"
#include "server/module/tool/compiler.h"
#include "server/module/tool/imports.h"
#include "server/module/tool/npy.h"
#include "server/module/tool/output_file.h"
#include "server/module/tool/pack_onnx.h"
#include "server/module/tool/targets.h"
#include "server/module/tool/text_manifest.h"
#include "server/module/tool/trial.h"
#include "server/module/writer.h"

namespace shunter::module {
namespace {

namespace fs = std::filesystem;

std::string ExtensionOf(const v1::Data& data) {
  return absl::AsciiStrToLower(fs::path(data.file()).extension().native());
}

bool IsGlsl(const std::string& extension) { return extension == ".comp" || extension == ".glsl"; }

bool IsSource(const v1::Code& code) {
  const std::string extension = ExtensionOf(code.data());
  return extension == ".c" || extension == ".cu" || IsGlsl(extension);
}

absl::Status CheckDeclaredData(const v1::Data& data) {
  if (data.file().empty()) return Invalid("data { file: \"...\" } is missing");
  if (data.file().find('\0') != std::string::npos)
    return Invalid("the file name holds a zero byte");
  if (data.offset() == 0 && data.size() == 0) return absl::OkStatus();
  return Invalid("data has an offset or a size, but a text manifest gives only a file");
}

class Packer {
 public:
  Packer(const PackOptions& options, const TextManifest& text, std::ostream& notes)
      : options_(options), text_(text), notes_(notes), manifest_(text.message()) {}

  absl::Status Run() {
    RETURN_IF_ERROR(Expand());
    RETURN_IF_ERROR(Import());
    std::vector<Step> fault;
    const absl::Status verified = VerifyManifest(manifest_, &fault);
    LeaveOutImported(fault);
    // Expand has changed the places of a kernel's code.
    if (!fault.empty() && fault[0].field_number == v1::Manifest::kKernelsFieldNumber)
      fault.resize(1);
    RETURN_IF_ERROR(text_.At(fault, verified));
    RETURN_IF_ERROR(text_.At({}, ChooseTargets()));

    RETURN_IF_ERROR(RefuseToOverwrite(options_.manifest));
    OutputFile output(options_.output);
    RETURN_IF_ERROR(output.Create());
    RETURN_IF_ERROR(LoadFiles());
    RETURN_IF_ERROR(text_.At({}, CheckViews(manifest_)));
    const auto module = WriteModule(manifest_, files_, output.fd());
    if (absl::IsInvalidArgument(module.status())) return text_.At({}, module.status());
    RETURN_IF_ERROR(WithContext(module.status(), Quote(options_.output.native())));
    RETURN_IF_ERROR(text_.At({}, CheckSpirvKernels(**module).status()));
    const auto warnings = TryPlanning(**module);
    RETURN_IF_ERROR(text_.At({}, warnings.status()));
    for (const std::string& warning : *warnings) notes_ << "warning: " << warning << "\n";
    RETURN_IF_ERROR(output.Publish());
    notes_ << "packed " << manifest_.name() << " for " << absl::StrJoin((*module)->targets(), ", ")
           << " (" << FormatBytes((*module)->size()) << ")\n";
    return absl::OkStatus();
  }

 private:
  // Gives each code its format, and each source one code for every form that it will compile to.
  absl::Status Expand() {
    for (int k = 0; k < manifest_.kernels_size(); ++k) {
      v1::Kernel& kernel = *manifest_.mutable_kernels(k);
      kernel.clear_code();
      for (int c = 0; c < text_.message().kernels(k).code_size(); ++c) {
        const Step way[] = {{v1::Manifest::kKernelsFieldNumber, k},
                            {v1::Kernel::kCodeFieldNumber, c}};
        const absl::Status status = ExpandCode(text_.message().kernels(k).code(c), kernel);
        RETURN_IF_ERROR(text_.At(way, WithContext(status, "kernel " + Quote(kernel.name()))));
      }
    }
    return absl::OkStatus();
  }

  absl::Status ExpandCode(v1::Code code, v1::Kernel& kernel) const {
    RETURN_IF_ERROR(CheckDeclaredData(code.data()));
    const std::string extension = ExtensionOf(code.data());
    std::vector<v1::Code::Format> formats;
    if (extension == ".c" || extension == ".so") formats = {v1::Code::ELF};
    if (extension == ".cu" || extension == ".cubin") formats = {v1::Code::CUBIN};
    if (extension == ".cu" || extension == ".ptx") formats.push_back(v1::Code::PTX);
    if (IsGlsl(extension) || extension == ".spv") formats = {v1::Code::SPIRV};
    if (code.format() != v1::Code::FORMAT_UNSPECIFIED) {
      if (IsSource(code) && std::ranges::count(formats, code.format()) == 0) {
        return Invalid(Quote(code.data().file()), " does not compile to ",
                       v1::Code::Format_Name(code.format()));
      }
      formats = {code.format()};
    }
    if (formats.empty()) {
      return Invalid(Quote(code.data().file()),
                     " does not end in .c, .cu, .comp, .glsl, .so, .cubin, .ptx or .spv, so its "
                     "format must be given");
    }
    std::set<std::string> architectures = {code.architecture()};
    if (formats.front() == v1::Code::SPIRV && code.architecture().empty()) {
      architectures = {"vulkan1.2"};
    } else if (IsSource(code) && code.architecture().empty()) {
      const auto defaults =
          extension == ".c" ? DefaultCpuArchitectures() : options_.cuda_architectures;
      architectures = {defaults.begin(), defaults.end()};
    }
    for (const std::string& architecture : architectures) {
      for (const v1::Code::Format format : formats) {
        code.set_architecture(architecture);
        code.set_format(format);
        *kernel.add_code() = code;
      }
    }
    return absl::OkStatus();
  }

  absl::Status Import() {
    const auto& imports = text_.message().imports();
    if (imports.size() > kMaxImports) {
      return text_.At(
          {}, Invalid("the import count is ", imports.size(), "; the limit is ", kMaxImports));
    }
    manifest_.clear_imports();
    for (int i = 0; i < imports.size(); ++i) {
      const Step way[] = {{v1::Manifest::kImportsFieldNumber, i}};
      RETURN_IF_ERROR(
          text_.At(way, WithContext(Import(imports[i]), "import " + Quote(imports[i].name()))));
    }
    return absl::OkStatus();
  }

  absl::Status Import(const v1::Import& declared) {
    if (declared.name().empty()) return Invalid("name is missing");
    if (declared.name().find('.') != std::string::npos)
      return Invalid("the name may not hold \".\"");
    if (declared.file().empty()) return Invalid("file is missing");
    if (imported_.contains(declared.name())) return Invalid("the name is used twice");
    v1::Data data;
    data.set_file(declared.file());
    RETURN_IF_ERROR(CheckDeclaredData(data));
    ASSIGN_OR_RETURN(const UniqueFd fd, OpenInput(PathOf(data)));
    const auto module = Module::Open(fd.get(), Module::Checksum::kVerify);
    RETURN_IF_ERROR(WithContext(module.status(), Quote(declared.file())));
    imported_[declared.name()] = *module;
    ASSIGN_OR_RETURN(v1::Manifest parts,
                     ExtractCalled((*module)->manifest(), declared.name(), text_.message()));
    for (v1::Weight& weight : *parts.mutable_weights()) {
      imported_weights_.insert(weight.name());
      Supply(*weight.mutable_data(), (*module)->BytesOf(weight.data()));
    }
    for (v1::Kernel& kernel : *parts.mutable_kernels()) {
      imported_kernels_.insert(kernel.name());
      for (v1::Code& code : *kernel.mutable_code()) {
        Supply(*code.mutable_data(), (*module)->BytesOf(code.data()));
      }
    }
    parts.MergeFrom(manifest_);
    manifest_ = std::move(parts);
    return absl::OkStatus();
  }

  // What is imported stands first in its list, and has no place in the text.
  void LeaveOutImported(std::vector<Step>& way) const {
    if (way.empty()) return;
    const auto* field = v1::Manifest::descriptor()->FindFieldByNumber(way[0].field_number);
    const google::protobuf::Reflection& fields = *v1::Manifest::GetReflection();
    way[0].index -= fields.FieldSize(manifest_, field) - fields.FieldSize(text_.message(), field);
    if (way[0].index < 0) way.clear();
  }

  absl::Status CanBuild(const std::string& target) const {
    for (const v1::Kernel& kernel : manifest_.kernels()) {
      for (const v1::Code& code : kernel.code()) {
        if (IsSource(code) && TargetOf(code) == target) return FindCompiler(target).status();
      }
    }
    return absl::OkStatus();
  }

  absl::Status ChooseTargets() {
    for (const std::string target : kTargets) {
      const bool listed = HasTarget(manifest_, target);
      const absl::Status buildable = CanBuild(target);
      if (std::ranges::count(options_.targets, target) != 0) {
        if (!listed) return Invalid("no program lists the target ", target);
        RETURN_IF_ERROR(WithContext(buildable, "cannot build the target " + target));
        continue;
      }
      if (options_.targets.empty() && listed) {
        if (buildable.ok()) continue;
        notes_ << "left out " << target << ": " << buildable.message() << "\n";
      }
      for (const std::string& name : RemoveTarget(target, manifest_)) {
        notes_ << "left out entry point " << name << ", which needs " << target << "\n";
      }
    }
    if (manifest_.entry_points().empty()) return Invalid("no entry point is left to pack");
    return absl::OkStatus();
  }

  absl::Status LoadFiles() {
    for (v1::Weight& weight : *manifest_.mutable_weights()) {
      if (imported_weights_.contains(weight.name())) continue;
      const absl::Status status = WithContext(LoadWeight(weight), "weight " + Quote(weight.name()));
      RETURN_IF_ERROR(
          At(text_.message().weights(), v1::Manifest::kWeightsFieldNumber, weight, status));
    }
    for (v1::Kernel& kernel : *manifest_.mutable_kernels()) {
      if (imported_kernels_.contains(kernel.name())) continue;
      for (v1::Code& code : *kernel.mutable_code()) {
        const absl::Status status = WithContext(LoadCode(code), "kernel " + Quote(kernel.name()));
        RETURN_IF_ERROR(
            At(text_.message().kernels(), v1::Manifest::kKernelsFieldNumber, kernel, status));
      }
    }
    return absl::OkStatus();
  }

  // Finds an item by name, since removing a target moves the rest.
  template <typename Item>
  absl::Status At(const google::protobuf::RepeatedPtrField<Item>& declared, int field_number,
                  const Item& item, const absl::Status& status) const {
    if (status.ok()) return status;
    const auto index = std::ranges::find(declared, item.name(), &Item::name) - declared.begin();
    const Step way[] = {{field_number, static_cast<int>(index)}};
    return text_.At(way, status);
  }

  absl::Status LoadWeight(v1::Weight& weight) {
    v1::Data& data = *weight.mutable_data();
    RETURN_IF_ERROR(CheckDeclaredData(data));
    ASSIGN_OR_RETURN(std::span<const std::byte> bytes, Map(data));
    if (ExtensionOf(data) == ".npy") {
      const auto array = ReadNpy(bytes);
      if (!array.ok()) return WithContext(array.status(), Quote(data.file()));
      if (!array->type.empty()) weight_types_[weight.name()] = array->type;
      bytes = array->elements;
    }
    Supply(data, bytes);
    return absl::OkStatus();
  }

  // A module does not keep a weight's type, so only here can a wrong one be noticed.
  absl::Status CheckViews(const google::protobuf::Message& message) const {
    if (const auto* view = dynamic_cast<const v1::View*>(&message)) {
      const auto stored = weight_types_.find(view->buffer());
      const char* wanted = NameOf(static_cast<DataType>(view->type()));
      if (stored == weight_types_.end() || stored->second == wanted) return absl::OkStatus();
      return Invalid("weight ", Quote(stored->first), " holds ", stored->second,
                     ", but a command reads it as ", wanted);
    }
    const google::protobuf::Reflection& fields = *message.GetReflection();
    std::vector<const google::protobuf::FieldDescriptor*> present;
    fields.ListFields(message, &present);
    for (const auto* field : present) {
      if (field->message_type() == nullptr) continue;
      if (!field->is_repeated()) RETURN_IF_ERROR(CheckViews(fields.GetMessage(message, field)));
      for (int i = 0; field->is_repeated() && i < fields.FieldSize(message, field); ++i) {
        RETURN_IF_ERROR(CheckViews(fields.GetRepeatedMessage(message, field, i)));
      }
    }
    return absl::OkStatus();
  }

  absl::Status LoadCode(v1::Code& code) {
    // For a source too, since this proves it to be a regular file.
    ASSIGN_OR_RETURN(std::span<const std::byte> bytes, Map(code.data()));
    if (IsSource(code)) {
      const fs::path source = PathOf(code.data());
      const auto [forms, added] = compiled_.try_emplace({source, code.architecture()});
      if (added) {
        auto result =
            Compile(TargetOf(code), source, code.architecture(), warned_.insert(source).second);
        if (!result.ok()) return WithContext(result.status(), Quote(code.data().file()));
        forms->second = *std::move(result);
      }
      const auto form = std::ranges::find(forms->second, code.format(), &CompiledCode::format);
      bytes = std::as_bytes(std::span(form->bytes));
    }
    // Some tools write PTX as a C string.
    while (code.format() == v1::Code::PTX && !bytes.empty() && bytes.back() == std::byte{0}) {
      bytes = bytes.first(bytes.size() - 1);
    }
    Supply(*code.mutable_data(), bytes);
    return absl::OkStatus();
  }

  // One file can give several kinds of contents, so each use has a name of its own.
  void Supply(v1::Data& data, std::span<const std::byte> bytes) {
    data.set_file(absl::StrCat(files_.size()));
    files_[data.file()] = bytes;
  }

  fs::path PathOf(const v1::Data& data) const {
    return options_.manifest.parent_path() / data.file();
  }

  absl::StatusOr<std::span<const std::byte>> Map(const v1::Data& data) {
    const fs::path path = PathOf(data);
    const auto [mapping, added] = mappings_.try_emplace(path);
    if (added) {
      ASSIGN_OR_RETURN(const UniqueFd fd, OpenInput(path));
      const absl::StatusOr<uint64_t> size = FileSize(fd.get());
      if (!size.ok()) return WithContext(size.status(), Quote(path.native()));
      ASSIGN_OR_RETURN(mapping->second, Mapping::Shared(fd.get(), *size, Mapping::Access::kRead));
    }
    return mapping->second.bytes();
  }

  absl::StatusOr<UniqueFd> OpenInput(const fs::path& path) const {
    RETURN_IF_ERROR(RefuseToOverwrite(path));
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    return OpenFile(path, O_RDONLY | O_NONBLOCK);
  }

  absl::Status RefuseToOverwrite(const fs::path& input) const {
    std::error_code ignored;
    if (!fs::equivalent(input, options_.output, ignored)) return absl::OkStatus();
    return Invalid("the output would overwrite the input ", Quote(input.native()));
  }

  const PackOptions& options_;
  const TextManifest& text_;
  std::ostream& notes_;
  v1::Manifest manifest_;
  std::map<fs::path, Mapping> mappings_;
  std::map<std::string, std::shared_ptr<const Module>> imported_;
  std::set<std::string> imported_weights_;
  std::set<std::string> imported_kernels_;
  // By source and architecture.
  std::map<std::pair<fs::path, std::string>, std::vector<CompiledCode>> compiled_;
  std::set<fs::path> warned_;
  std::map<std::string, std::string> weight_types_;
  Files files_;
};

}  // namespace

absl::Status Pack(const PackOptions& options, std::ostream& notes) {
  for (const std::string& architecture : options.cuda_architectures) {
    RETURN_IF_ERROR(
        WithContext(CheckArchitecture(v1::Code::CUBIN, architecture), "--cuda-architecture"));
  }
  if (options.manifest.extension() == ".onnx") return PackOnnx(options, notes);
  ASSIGN_OR_RETURN(const TextManifest text, TextManifest::Read(options.manifest));
  return Packer(options, text, notes).Run();
}

}  // namespace shunter::module
