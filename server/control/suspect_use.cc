#include "server/control/suspect_use.h"

#include <algorithm>

#include "base/status.h"
#include "server/module/entry_point.h"

namespace shunter::control {
namespace {

class SuspectUse {
 public:
  explicit SuspectUse(std::span<const std::shared_ptr<Buffer>> suspects) : suspects_(suspects) {}

  void Read(uint64_t handle) {
    const auto found = std::ranges::find(suspects_, handle, &Buffer::handle);
    if (found != suspects_.end()) refusal_.Update((*found)->CheckTrusted());
  }

  void Write(uint64_t handle, uint64_t offset, uint64_t size) {
    const auto found = std::ranges::find(suspects_, handle, &Buffer::handle);
    if (found != suspects_.end()) written_.push_back({*found, offset, size});
  }

  // The worker says what is wrong with a call that cannot be resolved.
  void Run(const v1::Call& call, const module::Module& module) {
    std::vector<module::GivenTensor> given;
    for (const v1::Binding& input : call.inputs()) {
      Read(input.buffer());
      given.push_back({input.name(),
                       static_cast<DataType>(input.type()),
                       {input.shape().data(), static_cast<size_t>(input.shape_size())}});
    }
    const auto entry_point = module.FindEntryPoint(call.entry_point());
    if (!entry_point.ok()) return;
    const auto layout = (*entry_point)->Resolve(given);
    if (!layout.ok()) return;
    for (const v1::Binding& output : call.outputs()) {
      const auto found =
          std::ranges::find(layout->outputs, output.name(), &module::TensorLayout::name);
      if (found == layout->outputs.end()) continue;
      const auto index = static_cast<int>(found - layout->outputs.begin());
      if ((*entry_point)->manifest().outputs(index).state()) Read(output.buffer());
      Write(output.buffer(), output.offset(), found->size);
    }
  }

  absl::StatusOr<std::vector<Place>> Finish() && {
    RETURN_IF_ERROR(refusal_);
    return std::move(written_);
  }

 private:
  const std::span<const std::shared_ptr<Buffer>> suspects_;
  absl::Status refusal_;
  std::vector<Place> written_;
};

}  // namespace

absl::StatusOr<std::vector<Place>> CheckUseOfSuspects(
    const v1::Submission& submission, std::span<const std::shared_ptr<Buffer>> suspects,
    const module::Module* module) {
  // Work of another kind has handle 0 in each of these.
  SuspectUse use(suspects);
  const v1::Copy& copy = submission.copy();
  use.Read(copy.source());
  use.Write(copy.destination(), copy.destination_offset(), copy.size());
  use.Write(submission.fill().buffer(), submission.fill().offset(), submission.fill().size());
  const v1::FileTransfer& load = submission.read_file();
  use.Write(load.buffer(), load.offset(), load.size());
  use.Read(submission.write_file().buffer());
  if (module != nullptr) use.Run(submission.call(), *module);
  return std::move(use).Finish();
}

}  // namespace shunter::control
