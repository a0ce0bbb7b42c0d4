// The `shunter` program.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <iostream>

#include "absl/strings/ascii.h"
#include "base/file.h"
#include "base/status.h"
#include "clients/cli/commands.h"
#include "clients/cli/top.h"

namespace shunter::cli {
namespace {

// The subcommands that need no daemon are other programs. Empty for any other subcommand.
std::vector<std::string> ToolFor(const std::string& subcommand) {
  if (subcommand == "compile") return {"python3", "-m", "shunter.compile"};
  if (subcommand != "pack" && subcommand != "inspect") return {};
  const std::filesystem::path beside = ProgramDirectory() / "shunter-module";
  return {access(beside.c_str(), X_OK) == 0 ? beside : beside.filename(), subcommand};
}

// If the arguments name a tool, becomes it or fails. Its arguments are not ours to parse.
absl::Status BecomeTool(std::span<char*> arguments) {
  size_t at = 1;
  // Each option that a subcommand can follow takes a value.
  while (at < arguments.size() && std::string_view(arguments[at]).starts_with("--")) {
    at += std::string_view(arguments[at]).find('=') == std::string_view::npos ? 2 : 1;
  }
  std::vector<std::string> tool = ToolFor(at < arguments.size() ? arguments[at] : "");
  if (tool.empty()) return absl::OkStatus();

  std::vector<char*> command;
  command.reserve(tool.size() + arguments.size());
  for (std::string& word : tool) command.push_back(word.data());
  std::ranges::copy(arguments.subspan(at + 1), std::back_inserter(command));
  command.push_back(nullptr);
  execvp(command[0], command.data());
  const int error = errno;
  return SystemError("cannot run " + Quote(tool[0]), error);
}

// A token comes by file, since other users can read a command line.
struct Access {
  std::string token_file;
  std::string ca;
  std::string certificate;
  std::string key;
};

absl::StatusOr<client::Client> Connect(const std::string& address, const Access& access) {
  constexpr uint64_t kLargestTokenFile = 64 << 10;
  std::string token;
  if (!access.token_file.empty()) {
    ASSIGN_OR_RETURN(token, ReadFile(access.token_file, kLargestTokenFile));
    absl::StripAsciiWhitespace(&token);
    if (token.empty()) return absl::InvalidArgumentError(Quote(access.token_file) + " is empty");
  }
  return client::Client::Connect(address, {}, {token, access.ca, access.certificate, access.key});
}

int Report(absl::Status status) {
  if (!std::cout.flush()) status.Update(absl::DataLossError("cannot write to standard output"));
  if (status.ok()) return 0;
  std::cerr << "shunter: " << status << '\n';
  return 1;
}

int Main(int argc, char** argv) {
  if (const absl::Status status = BecomeTool({argv, argv + argc}); !status.ok()) {
    return Report(status);
  }

  CLI::App app("Makes modules, and runs them on a Shunter daemon.", "shunter");
  app.set_version_flag("--version", SHUNTER_VERSION);
  app.require_subcommand(1)->fallthrough();
  std::string address;
  app.add_option("--address", address,
                 "HOST:PORT or unix:PATH (default: $SHUNTER_ADDRESS, or 127.0.0.1:8001)");

  Access access;
  app.add_option("--token-file", access.token_file, "Has a bearer token (default: $SHUNTER_TOKEN)");
  app.add_option("--ca", access.ca, "Use TLS, and trust this authority (default: $SHUNTER_CA)");
  app.add_option("--certificate", access.certificate,
                 "For mutual TLS (default: $SHUNTER_CERTIFICATE)");
  app.add_option("--key", access.key, "That certificate's key (default: $SHUNTER_KEY)");

  bool json = false;
  CLI::App* devices = app.add_subcommand("devices", "List devices, and say why any are missing");
  devices->add_flag("--json", json, "Print JSON");

  RunOptions run_options;
  CLI::App* run = app.add_subcommand("run", "Call a module file once, on .npy files");
  run->add_option("file", run_options.file, "A .shunt file")->required();
  run->add_option("--entry", run_options.entry_point, "Default: the only one, or \"forward\"");
  run->add_option("--device", run_options.device, "Default: the first that fits, GPUs first");
  run->add_option("--input", run_options.inputs, "NAME=FILE.npy, for each input");
  run->add_option("--output-dir", run_options.output_directory, "Gets NAME.npy for each output")
      ->required();

  std::string file;
  client::LoadOptions load_options;
  CLI::App* load = app.add_subcommand("load", "Publish a module under a name");
  load->add_option("file", file, "A .shunt file")->required();
  load->add_option("--name", load_options.name, "Default: the file's name, less its extension");
  load->add_option("--device", load_options.device, "Where to put it now");

  std::string name;
  CLI::App* unload = app.add_subcommand("unload", "Drop a published name");
  unload->add_option("name", name, "As `shunter list` shows it")->required();

  double seconds = 5;
  CLI::App* trace = app.add_subcommand("trace", "Record what the devices do, for Perfetto");
  trace->add_option("--seconds", seconds, "How long to record for (default: 5)");
  trace->add_option("-o,--output", file, "Gets the trace, as JSON")->required();

  TopOptions top_options;
  CLI::App* top = app.add_subcommand("top", "Watch devices, models, clients and queues; q quits");
  top->add_option("--interval", top_options.interval_seconds, "In seconds (default: 1)");
  top->add_flag("--once", top_options.once, "Print one screen, as when the output is no terminal");
  top->add_flag("--json", top_options.json, "Print the counts behind it, once");

  app.add_subcommand("list", "List the loaded modules")->add_flag("--json", json, "Print JSON");
  app.add_subcommand("compile", "Make a module from a PyTorch, ONNX, StableHLO or JAX model");
  app.add_subcommand("pack", "Make a module from a text manifest");
  app.add_subcommand("inspect", "Describe a module file");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  const absl::StatusOr<client::Client> client = Connect(address, access);
  if (!client.ok()) return Report(client.status());
  if (*devices) return Report(ShowDevices(*client, json));
  if (*run) return Report(Run(*client, run_options));
  if (*load) return Report(Load(*client, file, load_options));
  if (*trace) return Report(Trace(*client, seconds, file));
  if (*top) return Report(Top(*client, top_options));
  if (*unload) return Report(client->UnloadModule(name));
  return Report(ShowModules(*client, json));
}

}  // namespace
}  // namespace shunter::cli

int main(int argc, char** argv) { return shunter::cli::Main(argc, argv); }
