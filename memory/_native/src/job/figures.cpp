#include "job/figures.hpp"

#include "os/text.hpp"

namespace dm {

static std::string object(std::string fields) {
  if (!fields.empty()) fields.pop_back();
  return "{" + fields + "}";
}

static std::string json_of(const ProcessFigures& each) {
  std::string resident, written;
  for (std::size_t i = 0; i < each.files.size(); ++i) {
    auto& [path, file] = each.files[i];
    if (i < 5) resident += json_field(path.c_str(), file.resident);
    if (file.written >= MiB) written += json_field(path.c_str(), file.written);
  }
  return object(json_field("pid", each.pid) + "\"name\":" + json_string(each.name) + "," +
                json_field("allocated", each.allocated) + json_field("resident", each.resident()) +
                json_field("pool", each.pool) + json_field("shared", each.shared) +
                json_field("mapped_files", each.mapped_files) + json_field("other", each.other) +
                json_field("arrow", each.arrow) + json_field("copied", each.copied) +
                "\"largest_files\":" + object(resident) + ",\"overwritten_files\":" +
                object(written) + ",\"joined\":" + (each.joined ? "true," : "false,"));
}

static std::vector<const ProcessFigures*> largest_first(const JobFigures& job) {
  std::vector<const ProcessFigures*> sorted;
  for (const ProcessFigures& each : job.processes) sorted.push_back(&each);
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](auto* a, auto* b) { return a->used > b->used; });
  return sorted;
}

std::string JobFigures::json(u64 most) const {
  std::vector<std::string> texts(processes.size());
  u64 resident = 0, size = KiB + spill.json().size();
  for (const ProcessFigures* each : largest_first(*this)) {
    resident += each->resident();
    std::string text = json_of(*each);
    if ((size += text.size() + 1) <= most) texts[each - processes.data()] = std::move(text);
  }
  std::string rows, parts;
  for (const std::string& text : texts) rows += rows.empty() || text.empty() ? text : "," + text;
  for (auto [name, nbytes] : container) parts += json_field(name, nbytes);
  return object("\"processes\":[" + rows + "]," + json_field("resident", resident) +
                json_field("used", used) + json_field("peak", peak) + json_field("limit", limit) +
                json_field("soft_limit", soft_limit) + "\"container\":" + object(parts) +
                ",\"spill\":" + spill.json() + "," + json_field("time", u64(time * 1e9)));
}

std::string JobFigures::details_json() const {
  std::string rows;
  for (const ProcessFigures& each : processes)
    rows +=
        "\"" + std::to_string(each.pid) + "\":" +
        object(json_field("heap", each.heap) + json_field("own", each.own) +
               json_field("inherited", each.inherited) + json_field("busy", u64(each.busy * 1e9))) +
        ",";
  return object(rows);
}

static std::string label(const ProcessFigures& each) {
  return std::to_string(each.pid) + " (" + printable(each.name) + ")";
}

static const char* in_words(std::string_view part) {
  if (part == "tmpfs") return "files in the container's tmpfs, such as /dev/shm";
  if (part == "other_processes") return "other processes in the container";
  if (part == "locked_files") return "files that are locked in memory";
  return part == "kernel" ? "the kernel's own memory" : "the supervisor";
}

std::string JobFigures::describe_unrefusable() const {
  std::multimap<u64, std::string, std::greater<>> parts;
  std::map<std::string, u64> written;
  const ProcessFigures* most = nullptr;
  u64 other = 0;
  for (const ProcessFigures& each : processes) {
    for (auto& [path, file] : each.files) written[path] += file.written;
    if (!each.joined) {
      parts.emplace(each.pool + each.other + each.shared,
                    "process " + label(each) + ", which has not joined the job.");
      continue;
    }
    other += each.other;
    if (!most || each.other > most->other) most = &each;
  }
  if (most)
    parts.emplace(other,
                  "other memory, such as Python objects, which cannot be refused. The most, " +
                      format_size(most->other) + ", is in process " + label(*most) + ".");
  for (auto& [path, nbytes] : written)
    parts.emplace(nbytes, "overwritten pages of the mapped file " + printable(path) + ".");
  for (auto [name, nbytes] : container) parts.emplace(nbytes, std::string(in_words(name)) + ".");
  std::string text;
  int count = 0;
  for (auto& [nbytes, what] : parts)
    if (count++ < 3 && nbytes >= parts.begin()->first / 4)
      text += " " + format_size(nbytes) + " is " + what;
  return text;
}

std::string JobFigures::describe(bool is_overgrown) const {
  constexpr std::size_t MOST = 12;
  std::string text = "\nWith all caches dropped the job uses " + format_size(used) + ".";
  if (is_overgrown) text += " Growth that could not be refused has taken it past the limit.";
  text += describe_unrefusable() + " The processes:";
  std::vector<const ProcessFigures*> sorted = largest_first(*this);
  for (std::size_t i = 0; i < std::min(MOST, sorted.size()); ++i) {
    const ProcessFigures& each = *sorted[i];
    text += "\n  " + label(each) + ": " + format_size(each.allocated) + " allocated; resident " +
            format_size(each.pool) + " pool, " + format_size(each.shared) + " shared, " +
            format_size(each.mapped_files) + " mapped files, " + format_size(each.other) + " other";
  }
  if (sorted.size() > MOST) text += "\n  and " + std::to_string(sorted.size() - MOST) + " more";
  return text;
}

}  // namespace dm
