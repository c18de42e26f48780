#include "job/spill_figures.hpp"

#include <functional>

#include "os/text.hpp"

namespace dm {

constexpr u64 MOST_SHOWN = 10;

void SpillCounts::add(std::string_view text, u64 nbytes) {
  total += nbytes;
  u64 key = std::hash<std::string_view>()(text) | 1;
  for (Line& line : lines) {
    if (u64 none = 0; line.key.compare_exchange_strong(none, key)) {
      text.copy(line.text, sizeof line.text - 1);
      line.has_text = true;
    }
    if (line.key != key) continue;
    line.nbytes += nbytes;
    return;
  }
}

SpillFigures::SpillFigures(std::string where, SpillCounts& counts, u64 now,
                           const DiskTraffic& traffic)
    : folder(std::move(where)), current(now) {
  for (SpillCounts::Line& line : counts.lines)
    if (line.has_text)
      lines.emplace_back(std::string(line.text, strnlen(line.text, sizeof line.text)), line.nbytes);
  std::stable_sort(lines.begin(), lines.end(),
                   [](auto& a, auto& b) { return a.second > b.second; });
  total = counts.total;
  lines.resize(std::min<u64>(lines.size(), MOST_SHOWN));
  u64 rest = total;
  for (auto& [text, nbytes] : lines) rest = minus(rest, nbytes);
  if (rest && lines.size() == MOST_SHOWN) lines.emplace_back("(other lines)", rest);

  u64 ever_written = minus(traffic.written, traffic.cancelled);
  if (!total) {
    counts.read_before = traffic.read;
    counts.written_before = ever_written;
  }
  raise_to(counts.read, minus(traffic.read, counts.read_before));
  // The kernel counts a page as it is dirtied, and takes that back if it is dropped unwritten.
  written = minus(ever_written, counts.written_before);
  raise_to(counts.peak, current);
  peak = counts.peak;
  read = counts.read;
}

std::string SpillFigures::json() const {
  if (folder.empty()) return "null";
  std::string by_line;
  for (auto& [text, nbytes] : lines) by_line += json_field(text.c_str(), nbytes);
  if (!by_line.empty()) by_line.pop_back();
  return "{\"folder\":" + json_string(folder) + "," + json_field("current", current) +
         json_field("peak", peak) + json_field("total", total) + json_field("read", read) +
         json_field("written", written) + "\"lines\":{" + by_line + "}}";
}

}  // namespace dm
