#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backends/cuda/program.h"

namespace shunter::cuda {

// Puts a program's steps, each by way of `launch`, on their branches of a capture that is still
// empty. Whatever is captured next follows them all.
absl::Status CaptureBranches(const Program& program, CUstream stream,
                             const std::function<absl::Status(const Step&)>& launch);

// A program as a CUDA graph, for one frame at a time. One thread uses it at a time.
class Recording {
 public:
  // Slow. `program` outlives the result; `stream` is idle.
  static absl::StatusOr<std::unique_ptr<Recording>> Record(const Program& program,
                                                           const Frame& frame, CUstream stream);
  Recording(const Program& program, Frame frame) : program_(program), frame_(std::move(frame)) {}

  // Empty after a failed Patch.
  const Frame& frame() const { return frame_; }

  // Whether few enough steps use the bindings, and all of them are kernels.
  bool patchable() const { return patchable_; }

  // Points the graph at other bindings, using the idle `stream`. Launches already made keep theirs.
  absl::Status Patch(const Frame& frame, CUstream stream, const CapturePermit& permit);

  absl::Status Launch(CUstream stream) const {
    return CUDA_CALL(cuGraphLaunch, executable_.get(), stream);
  }

 private:
  // A step that uses a binding.
  struct BoundStep {
    const Step* step;
    std::vector<CUgraphNode> nodes;
  };

  absl::Status CaptureSteps(CUstream stream);
  absl::Status PatchSteps(const Frame& frame, CUstream stream, const CapturePermit& permit);

  const Program& program_;
  Frame frame_;
  Graph graph_;
  GraphExec executable_;
  bool patchable_ = false;
  std::vector<BoundStep> bound_steps_;
};

}  // namespace shunter::cuda
