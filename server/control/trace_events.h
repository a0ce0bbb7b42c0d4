#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace shunter::control {

// Writes events in Chrome's JSON trace format. Times are nanoseconds from the trace's start. Any
// text is safe to pass.
class TraceEvents {
 public:
  struct Track {
    uint32_t process = 0;
    uint32_t thread = 0;
  };
  using Arguments = std::span<const std::pair<const char*, std::string>>;

  // Once it has that many bytes, it drops all but notices.
  explicit TraceEvents(size_t limit) : limit_(limit) {}

  void NameProcess(uint32_t process, std::string_view name);
  void NameTrack(Track track, std::string_view name);
  // A track's slices must not overlap.
  void Slice(Track track, const char* category, std::string_view name, int64_t start, int64_t end,
             Arguments arguments = {});
  void Instant(Track track, const char* category, std::string_view name, int64_t time,
               Arguments arguments = {});
  // Between the slices that hold these moments. `from_time` is the earlier.
  void Arrow(std::string_view name, Track from, int64_t from_time, Track to, int64_t to_time);
  // Says that the record is incomplete.
  void Notice(uint32_t process, std::string_view text, int64_t time);

  bool full() const { return json_.size() >= limit_; }
  std::string Finish() &&;

 private:
  // Leaves the object open.
  void Open(const char* phase, Track track, const char* category, std::string_view name,
            int64_t time);
  void Close(Arguments arguments);
  void AddText(std::string_view text);
  void AddTime(int64_t nanoseconds);

  const size_t limit_;
  std::string json_ = R"({"displayTimeUnit":"ns","traceEvents":[)";
  uint64_t arrows_ = 0;
};

}  // namespace shunter::control
