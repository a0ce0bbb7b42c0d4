#include "server/serving/loader.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <future>
#include <thread>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/log/log.h"
#include "base/status.h"
#include "server/control/placement.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"
#include "server/module/onnx_import.h"
#include "server/module/text_format.h"
#include "server/serving/config.h"
#include "server/serving/layout.h"
#include "server/serving/limits.h"
#include "server/serving/module_model.h"

namespace shunter::serving {
namespace {

namespace fs = std::filesystem;
using inference::ModelInstanceGroup;
using module::Invalid;
using Checksum = module::Module::Checksum;
// By device.
using Instances = std::map<std::string, uint32_t>;

// The daemon works from a copy, so the repository's file can be replaced at any moment.
absl::Status CopyModule(const fs::path& file, int to, Watch& watch) {
  ASSIGN_OR_RETURN(const UniqueFd from, watch.Open(file));
  ASSIGN_OR_RETURN(const uint64_t size, FileSize(from.get()));
  std::vector<std::byte> block(1 << 20);
  for (uint64_t offset = 0; offset < size; offset += block.size()) {
    const auto part = std::span(block).first(std::min<uint64_t>(block.size(), size - offset));
    RETURN_IF_ERROR(ReadAt(from.get(), offset, part));
    RETURN_IF_ERROR(WriteAll(to, part));
  }
  return absl::OkStatus();
}

absl::Status WrapOnnx(const std::string& name, const fs::path& file, int to, Watch& watch) {
  std::deque<std::string> contents;
  // A model is in memory twice while it loads.
  uint64_t room = sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE);
  const auto read = [&](const fs::path& path,
                        uint64_t limit) -> absl::StatusOr<std::span<const std::byte>> {
    ASSIGN_OR_RETURN(contents.emplace_back(), watch.Read(path, std::min(limit, room)));
    room -= contents.back().size();
    return std::as_bytes(std::span(contents.back()));
  };
  module::OnnxSource source = {.name = name, .read = [&](const fs::path& location) {
                                 return read(file.parent_path() / location, module::kMaxBytes);
                               }};
  ASSIGN_OR_RETURN(source.model, read(file, module::kMaxOnnxBytes));
  std::vector<std::string> notes;
  RETURN_IF_ERROR(module::ImportOnnx(source, to, notes).status());
  for (const std::string& note : notes) log::Warning("model " + Quote(name) + ": " + note);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<control::StoredModule>> ReadModule(const VersionSource& source,
                                                                  control::Catalog& catalog,
                                                                  Watch& watch) {
  ASSIGN_OR_RETURN(const fs::path file, FindModelFile(source.path, source.config, watch));
  const bool compiled = file.extension() == ".shunt";
  auto module = catalog.CreateTransient(
      [&](int fd) {
        return compiled ? CopyModule(file, fd, watch)
                        : WrapOnnx(source.config.name(), file, fd, watch);
      },
      compiled ? Checksum::kVerify : Checksum::kTrust);
  if (watch.Changed()) return Invalid(Quote(file.native()), " changed while it was being read");
  if (!module.ok()) return WithContext(module.status(), Quote(file.native()));
  return module;
}

absl::Status ReadLabels(const fs::path& folder, Profile& profile, Watch& watch) {
  for (const inference::ModelOutput& output : profile.config.output()) {
    if (output.label_filename().empty()) continue;
    ASSIGN_OR_RETURN(const fs::path file,
                     Within(folder, output.label_filename(), "label_filename"));
    ASSIGN_OR_RETURN(std::string contents, watch.Read(file, kMaxLabelBytes));
    const absl::StatusOr<std::string> text = module::ToPlainText(std::move(contents));
    if (!text.ok()) return WithContext(text.status(), Quote(file.native()));
    if (std::ranges::count(*text, '\n') > kMaxLabels)
      return Invalid(Quote(file.native()), " has over ", kMaxLabels, " lines, which is the limit");
    std::vector<std::string> lines = absl::StrSplit(*text, '\n');
    if (lines.back().empty()) lines.pop_back();
    profile.labels[output.name()] = std::move(lines);
  }
  return absl::OkStatus();
}

// Those of the group's devices that exist and can run the module. They are all of one kind, the
// fastest, so that no request lands on a far slower device.
std::vector<const control::Device*> FindDevices(const ModelInstanceGroup& group,
                                                const module::Module& file,
                                                const control::Supervisor& supervisor) {
  std::vector<const control::Device*> found;
  const bool on_gpu = group.kind() == ModelInstanceGroup::KIND_GPU || !group.gpus().empty();
  for (const auto& device : supervisor.devices()) {
    if (!device->CanRun(file) || device->software()) continue;
    if (!found.empty() && !found.front()->SameKindAs(*device)) break;
    const auto listed = [&](int32_t index) {
      return device->name() == absl::StrCat(device->target(), ":", index);
    };
    if (device->target() == "cpu") {
      if (on_gpu) break;
      found.push_back(device.get());
    } else if (group.kind() != ModelInstanceGroup::KIND_CPU &&
               (group.gpus().empty() || std::ranges::any_of(group.gpus(), listed))) {
      found.push_back(device.get());
    }
  }
  return found;
}

absl::StatusOr<Instances> PlanInstances(const inference::ModelConfig& config,
                                        const control::StoredModule& module,
                                        const control::Supervisor& supervisor,
                                        std::vector<std::string>& ignored) {
  ASSIGN_OR_RETURN(const control::Device* usual, control::FindHome(supervisor, module));
  if (config.instance_group().empty()) return Instances{{usual->name(), 0}};
  Instances instances;
  for (const ModelInstanceGroup& group : config.instance_group()) {
    std::vector<const control::Device*> devices = FindDevices(group, module.file(), supervisor);
    if (devices.empty()) {
      devices = {usual};
      ignored.push_back(absl::StrCat("instance_group ", ModelInstanceGroup::Kind_Name(group.kind()),
                                     " (it runs on ", usual->name(), ")"));
    } else if (std::cmp_less(devices.size(), group.gpus_size())) {
      const auto name = [](std::string* list, const auto* device) { *list += device->name(); };
      ignored.push_back("instance_group.gpus (it runs on " + absl::StrJoin(devices, ", ", name) +
                        ")");
    }
    const int64_t asked = group.count() == 0 ? 1 : group.count();
    // As in Triton, the count is for each GPU, but for the CPUs together.
    const int64_t sharers = devices.front()->target() == "cpu" ? std::ssize(devices) : 1;
    for (int64_t index = 0; index < std::ssize(devices); ++index) {
      const int64_t share = asked < 0 ? asked : (asked + sharers - 1 - index % sharers) / sharers;
      if (share == 0) break;
      uint32_t& count = instances[devices[index]->name()];
      if (share < 0 || count + share > kMaxInstances) {
        return Invalid("instance_group's count is ", count + share, ", expected 1 to ",
                       kMaxInstances);
      }
      count += share;
    }
  }
  return instances;
}

internal::Policy PolicyOf(const inference::ModelConfig& config) {
  internal::Policy policy;
  if (!config.has_dynamic_batching()) return policy;
  const inference::ModelDynamicBatching& batching = config.dynamic_batching();
  policy.set_max_rows(config.max_batch_size());
  for (const int32_t size : batching.preferred_batch_size()) policy.add_preferred_rows(size);
  policy.set_delay_microseconds(batching.max_queue_delay_microseconds());
  return policy;
}

// The model before this one may have killed the worker, which is no fault of this one's.
absl::StatusOr<control::Link> AwaitWorker(const control::Device& device,
                                          const std::atomic<bool>& stopping) {
  const Time deadline = Clock::now() + std::chrono::seconds(15);
  while (true) {
    absl::StatusOr<control::Link> link = device.link();
    if ((link.ok() && link->worker->health().ok()) || stopping || Clock::now() > deadline)
      return link;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

absl::Status Place(control::StoredModule& module, const std::string& name,
                   const control::Supervisor& supervisor, const std::atomic<bool>& stopping) {
  ASSIGN_OR_RETURN(const control::Device* device, supervisor.Find(name));
  ASSIGN_OR_RETURN(const control::Link link, AwaitWorker(*device, stopping));
  const auto outcome = std::make_shared<std::promise<absl::Status>>();
  RETURN_IF_ERROR(
      module.PlaceOn(link.worker, [outcome](const auto& status) { outcome->set_value(status); }));
  return outcome->get_future().get();
}

}  // namespace

absl::StatusOr<Version> LoadVersion(const VersionSource& source, control::Services services,
                                    const FindModel& find, Watch& watch) {
  const auto profile = std::make_shared<Profile>();
  profile->version = source.number;
  profile->config = source.config;
  RETURN_IF_ERROR(ReadLabels(source.folder, *profile, watch));
  std::vector<std::string> ignored = ListIgnored(source.config);
  Version version;
  Instances instances;
  if (source.config.has_ensemble_scheduling()) {
    ASSIGN_OR_RETURN(version.model, Ensemble::Create(profile, find, services.copiers));
  } else {
    ASSIGN_OR_RETURN(version.module, ReadModule(source, services.catalog, watch));
    const module::Module& file = version.module->file();
    ASSIGN_OR_RETURN(const module::EntryPoint* entry_point, file.FindEntryPoint(""));
    RETURN_IF_ERROR(CompleteProfile(*entry_point, *profile, ignored));
    ASSIGN_OR_RETURN(instances,
                     PlanInstances(profile->config, *version.module, services.supervisor, ignored));
    // A replica that came later would take traffic with no warm-up.
    const bool confined =
        !profile->config.instance_group().empty() || !profile->config.model_warmup().empty();
    version.module->Configure(PolicyOf(profile->config), instances, confined);
    for (const auto& [device, count] : instances) {
      RETURN_IF_ERROR(Place(*version.module, device, services.supervisor, source.stopping));
    }
    version.model = std::make_shared<ModuleModel>(profile, services, version.module, *entry_point);
  }
  if (!ignored.empty()) {
    log::Warning(absl::StrCat("model ", Quote(source.config.name()),
                              ": these settings are not honoured: ", absl::StrJoin(ignored, ", ")));
  }
  for (const auto& [device, count] : instances) version.devices.push_back(device);
  if (instances.empty()) version.devices = {""};
  return version;
}

}  // namespace shunter::serving
