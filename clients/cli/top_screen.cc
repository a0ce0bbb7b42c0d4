#include "clients/cli/top_screen.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace shunter::cli {
namespace {

using Record = nlohmann::json;

// A row of the overview, and the same row earlier. What cannot be known is NaN.
struct Change {
  double Number(const char* key) const {
    return now.contains(key) && now[key].is_number() ? now[key].get<double>() : NAN;
  }
  double Rise(const char* key) const {
    if (seconds <= 0) return NAN;
    const double earlier = before != nullptr ? before->value(key, 0.0) : 0;
    // A count falls when a worker that has added to it is replaced.
    return Number(key) >= earlier ? Number(key) - earlier : NAN;
  }
  double Rate(const char* key) const { return Rise(key) / seconds; }
  std::string Text(const char* key) const { return now.value(key, ""); }
  bool Is(const char* key) const { return now.value(key, false); }

  const Record& now;
  const Record* before;
  double seconds;
};

std::string ShowCount(double value) {
  if (!std::isfinite(value)) return "-";
  if (value >= 1e6) return absl::StrFormat("%.1fM", value / 1e6);
  if (value >= 1e4) return absl::StrFormat("%.1fk", value / 1e3);
  return absl::StrFormat("%.*f", value < 10 && value != std::floor(value) ? 1 : 0, value);
}

std::string ShowTime(double seconds) {
  if (!std::isfinite(seconds)) return "-";
  if (seconds >= 3600) return absl::StrFormat("%.1fh", seconds / 3600);
  if (seconds >= 120) return absl::StrFormat("%.0fmin", seconds / 60);
  if (seconds >= 1) return absl::StrFormat("%.1fs", seconds);
  if (seconds >= 1e-3) return absl::StrFormat("%.1fms", seconds * 1e3);
  return absl::StrFormat("%.0fus", seconds * 1e6);
}

std::string ShowSize(double bytes) {
  return bytes >= 0 && bytes < 1e19 ? FormatBytes(static_cast<uint64_t>(bytes)) : "-";
}

std::string ShowShare(double share) {
  if (!std::isfinite(share)) return "-";
  share = std::clamp(share, 0.0, 1.0);
  return absl::StrFormat("[%-10s] %3.0f%%", std::string(std::lround(share * 10), '|'), share * 100);
}

struct Column {
  const char* title;
  std::function<std::string(const Change&)> cell;
  bool left = false;
};

Column TextColumn(const char* title, const char* key) {
  return {title, [key](const Change& row) { return row.Text(key); }, true};
}

Column NumberColumn(const char* title, const char* key, std::string (*show)(double) = ShowCount) {
  return {title, [key, show](const Change& row) { return show(row.Number(key)); }};
}

Column RateColumn(const char* title, const char* key, std::string (*show)(double) = ShowCount) {
  return {title, [key, show](const Change& row) { return show(row.Rate(key)); }};
}

Column MeanColumn(const char* title, const char* key) {
  return {title, [key](const Change& row) { return ShowTime(row.Rise(key) / row.Rise("timed")); }};
}

// Columns that do not fit are dropped from the end.
struct Table {
  const char* list;
  std::vector<Column> columns;
  // The highest comes first.
  std::function<double(const Change&)> rank;
};

std::vector<Column> AroundWork(std::vector<Column> first, const std::vector<Column>& last) {
  first.insert(first.end(),
               {RateColumn("DONE/S", "finished"), RateColumn("FAIL/S", "failed"),
                NumberColumn("PENDING", "pending"), MeanColumn("WAIT", "wait_seconds"),
                MeanColumn("QUEUE", "queue_seconds"), MeanColumn("EXEC", "execute_seconds")});
  first.insert(first.end(), last.begin(), last.end());
  return first;
}

std::string ShowCard(const Change& row) {
  std::vector<std::string> parts;
  const auto add = [&](double value, const char* unit) {
    if (std::isfinite(value)) parts.push_back(absl::StrFormat("%.0f%s", value, unit));
  };
  add(row.Number("gpu_utilization") * 100, "%");
  add(row.Number("gpu_watts"), "W");
  add(row.Number("gpu_celsius"), "C");
  return parts.empty() ? "-" : absl::StrJoin(parts, " ");
}

std::vector<Table> ListTables() {
  const auto by_rate = [](const Change& row) { return row.Rate("finished"); };
  const auto busy = [](const Change& row) {
    return row.Is("ready") ? ShowShare(row.Rate("busy_seconds")) : "NO WORKER";
  };
  const auto where = [](const Change& row) {
    const std::vector<std::string> devices = row.now.at("devices");
    return row.Is("quarantined") ? "QUARANTINED" : absl::StrJoin(devices, ",");
  };
  const auto link = [](const Change& row) { return row.Is("local") ? "local" : "gRPC"; };
  const Column memory = NumberColumn("MEMORY", "memory_bytes", ShowSize);
  return {{"devices",
           {TextColumn("DEVICE", "id"),
            {"BUSY", busy, true},
            RateColumn("DONE/S", "finished"),
            RateColumn("FAIL/S", "failed"),
            NumberColumn("PENDING", "pending"),
            MeanColumn("QUEUE", "queue_seconds"),
            MeanColumn("EXEC", "execute_seconds"),
            memory,
            NumberColumn("OF", "memory_limit_bytes", ShowSize),
            {"GPU", ShowCard},
            NumberColumn("RESTARTS", "restarts")},
           [](const Change&) { return 0; }},
          {"models",
           AroundWork({TextColumn("MODEL", "name")},
                      {NumberColumn("SIZE", "size_bytes", ShowSize), {"DEVICES", where, true}}),
           by_rate},
          {"tenants",
           AroundWork({TextColumn("TENANT", "id")},
                      {RateColumn("DEVICE TIME", "busy_seconds", ShowShare), memory}),
           by_rate},
          {"clients",
           {TextColumn("CLIENT", "name"),
            TextColumn("TENANT", "tenant"),
            RateColumn("DONE/S", "finished"),
            RateColumn("FAIL/S", "failed"),
            NumberColumn("QUEUES", "queues"),
            memory,
            {"LINK", link, true}},
           by_rate},
          {"queues",
           {TextColumn("QUEUE OF", "client"), TextColumn("DEVICE", "device"),
            NumberColumn("PRIORITY", "priority"), NumberColumn("DEPTH", "depth"),
            TextColumn("STATE", "state"), NumberColumn("AGE", "age_seconds", ShowTime),
            TextColumn("HEAD", "head")},
           [](const Change& row) { return row.Number("depth"); }}};
}

std::vector<Change> ListChanges(const Table& table, const Record& before, const Record& now) {
  const double seconds = now.value("uptime_seconds", 0.0) - before.value("uptime_seconds", 0.0);
  std::map<std::string, const Record*> earlier;
  for (const Record& row : before.at(table.list)) earlier[row.value("id", "")] = &row;
  const bool partial = before.value("left_out", Record::object()).value(table.list, 0) != 0;
  std::multimap<double, Change, std::greater<>> ranked;
  for (const Record& row : now.at(table.list)) {
    const Record* was = earlier[row.value("id", "")];
    // A row that was absent is new, unless it may have been left out.
    const Change change = {row, was, was == nullptr && partial ? 0 : seconds};
    const double rank = table.rank(change);
    ranked.emplace(std::isfinite(rank) ? rank : 0, change);
  }
  std::vector<Change> changes;
  for (const auto& [rank, change] : ranked) changes.push_back(change);
  return changes;
}

// The title, and then the rows.
std::vector<std::string> LayOut(const Table& table, std::span<const Change> rows, size_t columns) {
  const size_t widest = std::clamp<size_t>(columns / 4, 18, 64);
  std::vector<std::string> lines(rows.size() + 1);
  for (const Column& column : table.columns) {
    std::vector<std::string> cells = {column.title};
    for (const Change& row : rows) {
      std::string& cell = cells.emplace_back(Printable(column.cell(row)));
      if (cell.size() > widest) cell.replace(widest - 1, std::string::npos, "~");
    }
    // Wide enough that most figures do not move the columns as they change.
    const size_t width =
        std::max<size_t>(std::ranges::max(cells, {}, &std::string::size).size(), 6);
    const std::string gap = lines.front().empty() ? "" : "  ";
    if (!gap.empty() && lines.front().size() + gap.size() + width >= columns) break;
    for (size_t at = 0; at < cells.size(); ++at) {
      const std::string room(width - cells[at].size(), ' ');
      absl::StrAppend(&lines[at], gap, column.left ? cells[at] + room : room + cells[at]);
    }
  }
  return lines;
}

std::string Headline(const Record& now) {
  const std::string domain = Printable(now.value("domain", ""));
  const uint64_t stalled = now.value("stalled_waits", uint64_t{0});
  return absl::StrCat("Shunter", domain.empty() ? "" : ", domain ", domain, ": ",
                      now.value("ready", false) ? "ready" : "NOT READY", ", up ",
                      ShowTime(now.value("uptime_seconds", 0.0)),
                      stalled == 0 ? "" : absl::StrCat(", STALLED WAITS: ", stalled));
}

// Each table takes a row in turn, while there is room.
std::vector<size_t> ShareLines(const std::vector<std::vector<Change>>& rows, size_t lines) {
  std::vector<size_t> shown(rows.size());
  // The headline, and each table's title and the gap above it.
  size_t used = 1 + 2 * std::ranges::count_if(rows, [](const auto& one) { return !one.empty(); });
  for (bool grew = true; std::exchange(grew, false);) {
    for (size_t at = 0; at < rows.size() && used < lines; ++at) {
      if (shown[at] == rows[at].size()) continue;
      ++shown[at];
      ++used;
      grew = true;
    }
  }
  return shown;
}

std::vector<std::string> Draw(const Record& before, const Record& now, const Screen& screen) {
  std::vector<std::string> lines;
  const auto add = [&](std::string text, const char* style = nullptr) {
    // A character in the last column would wrap on some terminals.
    text.resize(std::min(text.size(), screen.columns - 1));
    absl::StripTrailingAsciiWhitespace(&text);
    if (screen.colour && style != nullptr) {
      text.resize(screen.columns - 1, ' ');
      text = absl::StrCat("\033[", style, "m", text, "\033[0m");
    }
    if (lines.size() < screen.lines) lines.push_back(std::move(text));
  };
  const bool well = now.value("ready", false) && now.value("stalled_waits", 0) == 0;
  add(Headline(now), well ? "1" : "1;31");

  const std::vector<Table> tables = ListTables();
  std::vector<std::vector<Change>> rows;
  rows.reserve(tables.size());
  for (const Table& table : tables) rows.push_back(ListChanges(table, before, now));
  const std::vector<size_t> shown = ShareLines(rows, screen.lines);
  for (size_t at = 0; at < tables.size(); ++at) {
    if (rows[at].empty()) continue;
    const Table& table = tables[at];
    const size_t all = rows[at].size() + now.at("left_out").value(table.list, size_t{0});
    add(all == shown[at] ? "" : absl::StrCat(shown[at], " of ", all, " ", table.list, ":"), "2");
    const auto laid = LayOut(table, std::span(rows[at]).first(shown[at]), screen.columns);
    add(laid.front(), "7");
    for (size_t row = 0; row < shown[at]; ++row) {
      const Change& change = rows[at][row];
      const bool ill =
          change.Rise("failed") > 0 || change.Is("quarantined") || !change.now.value("ready", true);
      add(laid[row + 1], ill ? "31" : nullptr);
    }
  }
  return lines;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> DrawTop(const std::string& before, const std::string& now,
                                                 const Screen& screen) {
  try {
    const Record latest = Record::parse(now);
    if (latest.at("version") != 1) {
      return absl::FailedPreconditionError("the daemon's overview needs a newer `shunter`");
    }
    return Draw(Record::parse(before), latest, screen);
  } catch (const Record::exception& error) {
    return absl::DataLossError("the daemon's overview is malformed: " + Printable(error.what()));
  }
}

}  // namespace shunter::cli
