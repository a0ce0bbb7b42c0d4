// A call in a debug mode, where each command is a step.
#include "server/worker/nans.h"
#include "server/worker/stepper.h"

namespace shunter::worker {

// What an output held before could look like a NaN.
void Stepper::ClearOutputs() {
  const module::CallLayout& layout = work_.call.layout;
  for (size_t i = 0; i < layout.outputs.size(); ++i) {
    if (!IsFloat(layout.outputs[i].type) ||
        work_.entry_point->manifest().outputs(static_cast<int>(i)).state()) {
      continue;
    }
    performer_.Add(hal::Clear{std::get<hal::Run>(*run_).bindings[layout.inputs.size() + i]});
  }
}

Task Stepper::RunPieces(const Program& program, Spans bindings) {
  auto scratch = co_await steps_.Await(services_.loans.OnDevice(program.scratch_size), "memory");
  CO_RETURN_IF_ERROR(WithContext(scratch.status(), Name("scratch")));
  bindings.push_back({(*scratch)->memory.get(), 0, program.scratch_size});
  // A copy that is still to be made gets no command the blame.
  CO_RETURN_IF_ERROR(co_await performer_.Step());
  for (const Program::Piece& piece : program.pieces) {
    performer_.Add(hal::Run{piece.executable.get(), bindings});
    CO_RETURN_IF_ERROR(co_await performer_.Step(Name(piece.label)));
    for (const hal::View& tensor : piece.watched) {
      const absl::Status inspected = co_await Inspect(tensor, bindings);
      CO_RETURN_IF_ERROR(WithContext(inspected, Name(piece.label)));
    }
  }
  co_return absl::OkStatus();
}

Task Stepper::Inspect(const hal::View& tensor, const Spans& bindings) {
  const uint64_t size = tensor.range.size;
  CO_ASSIGN_OR_RETURN(const Loans::Loan copy, co_await steps_.Await(services_.loans.OnHost(size)));
  performer_.Add(hal::Transfer{Locate(tensor.range, bindings), {copy->memory.get(), 0, size}});
  CO_RETURN_IF_ERROR(co_await performer_.Step());
  const Outcome checked = services_.background.RunWithin(
      Background::Kind::kFiles, std::chrono::hours(1),
      [tensor, bytes = copy->pages.bytes()] { return CheckForNans(tensor, bytes); }, copy);
  co_return (co_await steps_.Await(checked, "the search for NaNs")).status();
}

}  // namespace shunter::worker
