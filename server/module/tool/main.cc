// The program behind `shunter pack` and `shunter inspect`.
#include <fcntl.h>

#include <csignal>
#include <iostream>

#include "CLI/CLI.hpp"
#include "base/file.h"
#include "base/status.h"
#include "google/protobuf/text_format.h"
#include "server/module/module.h"
#include "server/module/spirv_kernels.h"
#include "server/module/tool/inspect.h"
#include "server/module/tool/pack.h"

namespace shunter::module {
namespace {

struct InspectOptions {
  std::string file;
  bool json = false;
  bool manifest = false;
};

absl::Status Inspect(const InspectOptions& options) {
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(options.file, O_RDONLY | O_NONBLOCK));
  const auto opened = Module::Open(fd.get(), Module::Checksum::kVerify);
  RETURN_IF_ERROR(WithContext(opened.status(), Quote(options.file)));
  const Module& module = **opened;
  RETURN_IF_ERROR(WithContext(CheckSpirvKernels(module).status(), Quote(options.file)));
  std::string text;
  if (options.manifest) {
    google::protobuf::TextFormat::Printer printer;
    printer.SetUseShortRepeatedPrimitives(true);
    printer.PrintToString(module.manifest(), &text);
  } else {
    text = options.json ? DescribeAsJson(module) : DescribeAsText(module);
  }
  return WriteAll(STDOUT_FILENO, std::as_bytes(std::span(text)));
}

int Main(int argc, char** argv) {
  CLI::App app("Make and examine module files.", "shunter");
  app.set_version_flag("--version", SHUNTER_VERSION);
  app.require_subcommand(1);

  PackOptions pack_options;
  std::string manifest;
  std::string output;
  CLI::App* pack = app.add_subcommand("pack", "Make a module from a text manifest and its files");
  pack->add_option("MANIFEST", manifest,
                   "A Manifest message in protobuf's text format, or an .onnx file")
      ->required();
  pack->add_option("-o,--output", output, "The module to write, such as model.shunt")->required();
  pack->add_option(
          "--target", pack_options.targets,
          "The targets to build, joined by commas (default: all whose compiler is present)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember({"cpu", "cuda", "vulkan"}));
  pack->add_option("--cuda-architecture", pack_options.cuda_architectures,
                   "What to compile .cu files for (default: sm_80,sm_90)")
      ->delimiter(',');
  pack->footer(
      "C is compiled with $CC or cc, CUDA with $NVCC or nvcc, and GLSL with $GLSLC or glslc.");

  InspectOptions inspect_options;
  CLI::App* inspect = app.add_subcommand("inspect", "Verify a module file and describe it");
  inspect->add_option("FILE", inspect_options.file, "A module file")->required();
  CLI::Option* json = inspect->add_flag("--json", inspect_options.json, "Describe it as JSON");
  inspect->add_flag("--manifest", inspect_options.manifest, "Print its whole manifest as text")
      ->excludes(json);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  // A file size limit then gives an error, and an ignored SIGCHLD cannot hide a compiler's status.
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  pack_options.manifest = manifest;
  pack_options.output = output;
  const absl::Status status =
      pack->parsed() ? Pack(pack_options, std::cerr) : Inspect(inspect_options);
  if (status.ok()) return 0;
  std::cerr << "shunter " << (pack->parsed() ? "pack" : "inspect") << ": " << status.message()
            << "\n";
  return 1;
}

}  // namespace
}  // namespace shunter::module

int main(int argc, char** argv) { return shunter::module::Main(argc, argv); }
