#include "server/control/trace_events.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::control {

void TraceEvents::NameProcess(uint32_t process, std::string_view name) {
  Open("M", {process}, "", "process_name", 0);
  Close({{{"name", std::string(name)}}});
}

void TraceEvents::NameTrack(Track track, std::string_view name) {
  if (full()) return;
  Open("M", track, "", "thread_name", 0);
  Close({{{"name", std::string(name)}}});
}

void TraceEvents::Slice(Track track, const char* category, std::string_view name, int64_t start,
                        int64_t end, Arguments arguments) {
  if (full()) return;
  Open("X", track, category, name, start);
  json_ += R"(,"dur":)";
  AddTime(end - start);
  Close(arguments);
}

void TraceEvents::Instant(Track track, const char* category, std::string_view name, int64_t time,
                          Arguments arguments) {
  if (full()) return;
  Open("i", track, category, name, time);
  json_ += R"(,"s":"t")";
  Close(arguments);
}

void TraceEvents::Arrow(std::string_view name, Track from, int64_t from_time, Track to,
                        int64_t to_time) {
  if (full()) return;
  ++arrows_;
  Open("s", from, "signal", name, from_time);
  absl::StrAppend(&json_, R"(,"id":)", arrows_, "}");
  Open("f", to, "signal", name, to_time);
  absl::StrAppend(&json_, R"(,"id":)", arrows_, R"(,"bp":"e"})");
}

void TraceEvents::Notice(uint32_t process, std::string_view text, int64_t time) {
  Open("i", {process}, "notice", text, time);
  json_ += R"(,"s":"p"})";
}

std::string TraceEvents::Finish() && {
  json_ += "\n]}\n";
  return std::move(json_);
}

void TraceEvents::Open(const char* phase, Track track, const char* category, std::string_view name,
                       int64_t time) {
  absl::StrAppend(&json_, json_.back() == '[' ? "\n" : ",\n", R"({"ph":")", phase, R"(","pid":)",
                  track.process, R"(,"tid":)", track.thread, R"(,"cat":")", category,
                  R"(","name":)");
  AddText(name);
  json_ += R"(,"ts":)";
  AddTime(time);
}

void TraceEvents::Close(Arguments arguments) {
  for (const auto& argument : arguments) {
    absl::StrAppend(&json_, &argument == arguments.data() ? R"(,"args":{")" : R"(,")",
                    argument.first, R"(":)");
    AddText(argument.second);
  }
  json_ += arguments.empty() ? "}" : "}}";
}

void TraceEvents::AddText(std::string_view text) {
  json_ += '"';
  for (const char character : Printable(text)) {
    if (character == '"' || character == '\\') json_ += '\\';
    json_ += character;
  }
  json_ += '"';
}

// The format counts microseconds.
void TraceEvents::AddTime(int64_t nanoseconds) {
  absl::StrAppend(&json_, nanoseconds / 1000, ".", absl::Dec(nanoseconds % 1000, absl::kZeroPad3));
}

}  // namespace shunter::control
