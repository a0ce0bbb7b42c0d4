#include "clients/cli/commands.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/data_type.h"
#include "base/file.h"
#include "base/status.h"
#include "clients/cli/npy.h"

namespace shunter::cli {
namespace {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

void PrintTable(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      std::cout << row[i] << std::string(widths[i] + 2 - row[i].size(), ' ');
    }
    std::cout << row.back() << '\n';
  }
}

void PrintJson(const Json& json) {
  std::cout << json.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

std::string Listed(const std::vector<std::string>& items) {
  return items.empty() ? "-" : absl::StrJoin(items, ",");
}

absl::StatusOr<client::Tensor> ReadInput(const std::string& argument) {
  const size_t equals = argument.find('=');
  if (equals == 0 || equals == std::string::npos) {
    return absl::InvalidArgumentError("--input takes NAME=FILE.npy, not " + Quote(argument));
  }
  const std::string path = argument.substr(equals + 1);
  constexpr uint64_t kLargestInput = 1 << 30;
  ASSIGN_OR_RETURN(std::string file, ReadFile(path, kLargestInput));
  absl::StatusOr<client::Tensor> tensor = ParseNpy(std::move(file));
  if (!tensor.ok()) return WithContext(tensor.status(), Quote(path));
  tensor->name = argument.substr(0, equals);
  return tensor;
}

absl::Status WriteOutput(const std::filesystem::path& directory, const client::Tensor& output) {
  // The module chose the name, and must not choose the directory too.
  if (output.name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    return absl::InvalidArgumentError("output " + Quote(output.name) + " cannot name a file");
  }
  ASSIGN_OR_RETURN(const std::string header, NpyHeader(output));
  const std::filesystem::path path = directory / (output.name + ".npy");
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC));
  for (const std::string* part : {&header, &output.data}) {
    RETURN_IF_ERROR(
        WithContext(WriteAll(fd.get(), std::as_bytes(std::span(*part))), Quote(path.native())));
  }
  std::cout << path.native() << "  "
            << FormatTensorType(static_cast<DataType>(output.type), output.shape) << '\n';
  return absl::OkStatus();
}

// Leaves nothing changed. The result keeps a FIFO's reader from seeing an early end.
absl::StatusOr<UniqueFd> CheckWritable(const std::filesystem::path& file) {
  absl::StatusOr<UniqueFd> existing = OpenFile(file, O_WRONLY);
  if (!absl::IsNotFound(existing.status())) return existing;
  // O_EXCL refuses a link to a file that has yet to be made. It is that file which is removed.
  std::error_code error;
  const int exclusive = std::filesystem::is_symlink(file, error) ? 0 : O_EXCL;
  ASSIGN_OR_RETURN(UniqueFd created, OpenFile(file, O_WRONLY | O_CREAT | exclusive));
  unlink(std::filesystem::canonical(file, error).c_str());
  return created;
}

}  // namespace

absl::Status ShowDevices(const client::Client& client, bool json) {
  ASSIGN_OR_RETURN(const client::DeviceList list, client.ListDevices());
  if (json) {
    Json result = {{"devices", Json::array()}, {"missing", Json::array()}};
    for (const client::Device& device : list.devices) {
      result["devices"].push_back({{"name", device.name},
                                   {"target", device.target},
                                   {"description", device.description},
                                   {"uuid", device.uuid},
                                   {"architecture", device.architecture},
                                   {"memory_bytes", device.memory_bytes},
                                   {"numa_node", device.numa_node},
                                   {"ready", device.ready},
                                   {"worker_pid", device.worker_pid}});
    }
    for (const auto& [target, reason] : list.missing) {
      result["missing"].push_back({{"target", target}, {"reason", reason}});
    }
    PrintJson(result);
    return absl::OkStatus();
  }

  std::vector<Row> rows = {{"DEVICE", "STATE", "ARCHITECTURE", "MEMORY", "DESCRIPTION"}};
  for (const client::Device& device : list.devices) {
    rows.push_back({device.name, device.ready ? "ready" : "restarting", device.architecture,
                    FormatBytes(device.memory_bytes), device.description});
  }
  PrintTable(rows);
  for (const auto& [target, reason] : list.missing) {
    std::cout << "no " << target << " device: " << reason << '\n';
  }
  return absl::OkStatus();
}

absl::Status ShowModules(const client::Client& client, bool json) {
  ASSIGN_OR_RETURN(const std::vector<client::ModuleInfo> modules, client.ListModules());
  Json objects = Json::array();
  std::vector<Row> rows = {{"NAMES", "ID", "SIZE", "TARGETS", "DEVICES", "ENTRY POINTS"}};
  for (const client::ModuleInfo& module : modules) {
    std::vector<std::string> entry_points;
    entry_points.reserve(module.entry_points.size());
    for (const client::Signature& entry : module.entry_points) entry_points.push_back(entry.name);
    objects.push_back({{"id", module.id},
                       {"label", module.label},
                       {"names", module.names},
                       {"size_bytes", module.size_bytes},
                       {"targets", module.targets},
                       {"devices", module.devices},
                       {"entry_points", entry_points}});
    rows.push_back({Listed(module.names), module.id.substr(0, 12), FormatBytes(module.size_bytes),
                    Listed(module.targets), Listed(module.devices), Listed(entry_points)});
  }
  if (json) {
    PrintJson({{"modules", objects}});
  } else {
    PrintTable(rows);
  }
  return absl::OkStatus();
}

absl::Status Load(const client::Client& client, const std::filesystem::path& file,
                  client::LoadOptions options) {
  if (options.name.empty()) options.name = file.stem();
  ASSIGN_OR_RETURN(const client::ModuleInfo module, client.LoadModule(file, options));
  std::cout << options.name << "  " << module.id << '\n';
  return absl::OkStatus();
}

absl::Status Run(const client::Client& client, const RunOptions& options) {
  std::vector<client::Tensor> inputs;
  for (const std::string& argument : options.inputs) {
    ASSIGN_OR_RETURN(inputs.emplace_back(), ReadInput(argument));
  }
  ASSIGN_OR_RETURN(const client::ModuleInfo module,
                   client.LoadModule(options.file, {.device = options.device}));

  client::Invocation invocation{module.id, options.entry_point, options.device};
  for (const client::Tensor& input : inputs) {
    invocation.inputs.push_back(
        {input.name, input.type, input.shape, std::as_bytes(std::span(input.data))});
  }
  ASSIGN_OR_RETURN(const std::vector<client::Tensor> outputs, client.Invoke(invocation));

  std::error_code error;
  std::filesystem::create_directories(options.output_directory, error);
  if (error) return SystemError("cannot create " + Quote(options.output_directory), error.value());
  for (const client::Tensor& output : outputs) {
    RETURN_IF_ERROR(WriteOutput(options.output_directory, output));
  }
  return absl::OkStatus();
}

absl::Status Trace(const client::Client& client, double seconds,
                   const std::filesystem::path& file) {
  if (!(seconds > 0 && seconds < 1e6)) {
    return absl::InvalidArgumentError(absl::StrCat("cannot record for ", seconds, " seconds"));
  }
  ASSIGN_OR_RETURN(const UniqueFd checked, CheckWritable(file));
  const std::chrono::milliseconds duration(std::max(std::llround(seconds * 1000), 1LL));
  const auto begun = [&] { std::cerr << "shunter: recording for " << seconds << " s\n"; };
  ASSIGN_OR_RETURN(const std::string trace, client.Trace(duration, begun));
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(file, O_WRONLY | O_CREAT | O_TRUNC));
  return WithContext(WriteAll(fd.get(), std::as_bytes(std::span(trace))), Quote(file.native()));
}

}  // namespace shunter::cli
