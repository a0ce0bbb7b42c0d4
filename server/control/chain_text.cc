#include "server/control/chain_text.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"

namespace shunter::control {
namespace {

bool Sees(const Viewer& viewer, const Chain::Step& step) {
  return viewer.sees_all || viewer.queues.contains(step.submission->queue());
}

bool Sees(const Viewer& viewer, const v1::TimelinePoint* point) {
  return point != nullptr && (viewer.sees_all || viewer.timelines.contains(point->timeline()));
}

std::string NameWork(const Viewer& viewer, const Chain::Step& step) {
  if (!Sees(viewer, step)) return "other work";
  const uint64_t queue = step.submission->queue();
  return absl::StrCat(Printable(step.submission->label()), " on ",
                      queue == 0 ? "" : absl::StrCat("queue ", queue, " of "), step.device->device);
}

// What comes before the work that would signal the point. `from` waits for it, unless it is first.
std::string NameWait(const Viewer& viewer, const Chain::Step* from,
                     const v1::TimelinePoint& point) {
  const char* subject = from == nullptr       ? "the wait is for "
                        : Sees(viewer, *from) ? "that waits for "
                                              : "that depends on ";
  if (!Sees(viewer, &point)) return absl::StrCat(subject, "a released timeline, which ");
  const uint64_t name = viewer.sees_all ? point.timeline() : viewer.timelines.at(point.timeline());
  return absl::StrCat(subject, "timeline ", name, " at ", point.value(), ", which ");
}

// Empty if the viewer may see nothing of the link.
std::string DescribeLink(const Viewer& viewer, const Chain::Step* from, const Chain::Step& step) {
  const std::string work = NameWork(viewer, step);
  if (from == nullptr && step.point == nullptr) return work + " is held up";
  const bool from_seen = from != nullptr && Sees(viewer, *from);
  if (step.point != nullptr && (from_seen || Sees(viewer, step.point))) {
    return NameWait(viewer, from, *step.point) + "is to be signalled by " + work;
  }
  if (from_seen) return "that is queued behind " + work;
  return Sees(viewer, step) ? "that depends on " + work : "";
}

std::string DescribeWork(const internal::Activity::Submission& submission) {
  if (submission.started() == 0) return "that waits for the device, or is being prepared";
  if (submission.blocked_on().empty()) return "that is running";
  return "that is running, and waits for " + Printable(submission.blocked_on());
}

std::string DescribeEnd(const Chain& chain, const Viewer& viewer) {
  const Chain::Step* last = chain.steps.empty() ? nullptr : &chain.steps.back();
  const bool seen = last != nullptr && Sees(viewer, *last);
  switch (chain.end) {
    case Chain::End::kWork:
      return seen ? DescribeWork(*last->submission) : "";
    case Chain::End::kUnsignalled:
      if (!seen && !Sees(viewer, chain.unsignalled)) return "";
      return NameWait(viewer, last, *chain.unsignalled) + "nothing has been submitted to signal";
    case Chain::End::kLoop:
      return seen ? "that is named above, so only a signal from elsewhere can end the wait" : "";
    case Chain::End::kCycle:
      return "that closes a cycle";
    case Chain::End::kCut:
      return "";
  }
  return "";
}

}  // namespace

std::vector<std::string> DescribeChain(const Chain& chain, const Viewer& viewer) {
  std::vector<std::string> lines;
  const size_t count = std::min(chain.steps.size(), kMaxChainSteps);
  for (size_t index = 0; index < count; ++index) {
    const Chain::Step* from = index == 0 ? nullptr : &chain.steps[index - 1];
    lines.push_back(DescribeLink(viewer, from, chain.steps[index]));
  }
  if (chain.end == Chain::End::kCut || count < chain.steps.size()) lines.emplace_back("and so on");
  lines.push_back(DescribeEnd(chain, viewer));
  std::erase(lines, "");
  return lines;
}

}  // namespace shunter::control
