#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/task_runner.h"
#include "server/control/heap_trimmer.h"
#include "server/control/module_usage.h"
#include "server/control/store.h"
#include "server/control/stored_module.h"
#include "server/control/supervisor.h"
#include "server/control/tenant.h"

namespace shunter::control {

// The daemon's modules, by id and by name. A module stays while it has a name or a hold.
// Thread-safe; lookups never wait for the disk.
class Catalog {
 public:
  struct Options {
    // Empty for none.
    std::string name;
    // Take a hold, to be ended with DropHolds.
    bool hold = false;
    // Empty to let the daemon choose.
    std::string device;
    // Whose quota the name and the hold count against.
    uint32_t tenant = 0;
    // Set once the caller has given up, after which the load changes nothing.
    std::shared_ptr<std::atomic<bool>> cancelled = std::make_shared<std::atomic<bool>>();
  };
  using Loaded = std::function<void(absl::StatusOr<v1::Module>)>;

  Catalog(Store store, const Supervisor& supervisor)
      : supervisor_(supervisor), store_(std::move(store)) {}

  // Before Recover. Without it, nobody has a quota.
  void SetTenants(std::vector<TenantSettings> tenants) { usage_.SetTenants(std::move(tenants)); }

  // Brings back the named modules, before any other call. One that is damaged keeps its name and
  // its file, and using it says what is wrong.
  absl::Status Recover();

  absl::StatusOr<std::unique_ptr<Upload>> BeginUpload() const { return store_.BeginUpload(); }

  // Verifies the upload, puts it on a device and only then stores and names it: a load that fails
  // changes nothing. `loaded` is called on another thread.
  void Load(std::shared_ptr<Upload> upload, Options options, Loaded loaded);

  // A module outside the store, from a file that `write` fills and that goes when the module does.
  absl::StatusOr<std::shared_ptr<StoredModule>> CreateTransient(
      absl::FunctionRef<absl::Status(int fd)> write, module::Module::Checksum checksum);
  // Gives such a module a name, which hides any stored one's. Null takes the name away.
  void Serve(const std::string& name, std::shared_ptr<StoredModule> module);

  void RemoveName(std::string name, Done done);
  void DropHolds(std::string id, size_t count, Done done = nullptr, uint32_t tenant = 0);

  // By name or id.
  absl::StatusOr<std::shared_ptr<StoredModule>> Find(std::string_view reference) const;
  absl::StatusOr<v1::Module> Describe(std::string_view reference) const;
  std::vector<v1::Module> List() const;
  // Served ones too.
  std::vector<std::shared_ptr<StoredModule>> Modules() const;
  struct Listed {
    std::shared_ptr<StoredModule> module;
    // In order, less those that a served module hides.
    std::vector<std::string> names;
  };
  std::vector<Listed> ListWithNames() const;
  size_t size() const;
  // Rises, and every worker is told, after a name or an id has stopped meaning what it did.
  uint64_t generation() const { return generation_; }

 private:
  struct Entry {
    std::shared_ptr<StoredModule> module;
    // With the tenant that gave each.
    std::map<std::string, uint32_t> names;
    size_t holds = 0;
  };

  absl::StatusOr<std::shared_ptr<StoredModule>> Verify(
      UniqueFd file, module::Module::Checksum checksum = module::Module::Checksum::kVerify);
  // The upload itself, or a new one that wraps it if it is an ONNX model.
  absl::StatusOr<std::shared_ptr<Upload>> AsModule(std::shared_ptr<Upload> upload,
                                                   const std::string& name) const;
  absl::Status RefuseIfServed(const std::string& name) const;
  absl::Status CheckQuota(const StoredModule& module, const Options& options) const;
  absl::Status VerifyAndPlace(const std::shared_ptr<Upload>& given, const Options& options,
                              const Loaded& loaded);
  absl::StatusOr<const Entry*> FindLocked(std::string_view reference) const;
  v1::Module DescribeEntry(const Entry& entry) const;

  // These run on `disk_`, the only thread that changes the store, `entries_` or `names_`.
  absl::StatusOr<v1::Module> Commit(Upload& upload, std::shared_ptr<StoredModule> module,
                                    const Options& options);
  absl::Status Unname(const std::string& name);
  std::string DetachLocked(const std::string& name);
  void Collect(const std::string& id);
  void AdvanceGeneration();

  const Supervisor& supervisor_;
  Store store_;
  std::atomic<uint64_t> last_key_ = 0;
  std::atomic<uint64_t> generation_ = 0;
  HeapTrimmer heap_;

  mutable std::mutex mutex_;
  std::map<std::string, Entry, std::less<>> entries_;
  // By name.
  std::map<std::string, Entry, std::less<>> served_;
  // A name's id, or what is wrong with its module.
  std::map<std::string, absl::StatusOr<std::string>, std::less<>> names_;
  ModuleUsage usage_;

  TaskRunner disk_{1};
  // Destroyed first, since its tasks post to the other.
  TaskRunner verifiers_{2};
};

}  // namespace shunter::control
