#include "os/pressure.hpp"

namespace dm {

u64 resident_bytes() {
  FileText<> statm("/proc/self/statm");
  const char* second = std::strchr(statm.text, ' ');
  return second ? parse_number(second + 1, 0) * SYSTEM_PAGE : 0;
}

u64 ContainerLimit::charged() const {
  const char* name = version_1 ? "/memory.usage_in_bytes" : "/memory.current";
  return parse_number(FileText<>(folder, name).text, 0);
}

u64 ContainerLimit::used() const {
  FileText<8 * KiB> stat(folder, "/memory.stat");
  const char* key = version_1 ? "total_inactive_file " : "inactive_file ";
  return minus(charged(), number_after(stat.text, key));
}

u64 ContainerLimit::room_before_kill() const {
  FileText<8 * KiB> stat(folder, "/memory.stat");
  u64 reclaimable = 0;
  for (const char* key :
       {version_1 ? "total_inactive_file " : "inactive_file ",
        version_1 ? "total_active_file " : "\nactive_file ", "\nslab_reclaimable "})
    reclaimable += number_after(stat.text, key);
  return minus(kill_limit, minus(charged(), reclaimable));
}

ContainerLimits::ContainerLimits(const char* root) {
  FileText<4 * KiB> groups(root, "/proc/self/cgroup");
  char* rest = nullptr;
  for (char* line = strtok_r(groups.text, "\n", &rest); line;
       line = strtok_r(nullptr, "\n", &rest)) {
    char* controllers = std::strchr(line, ':');
    char* group = controllers ? std::strchr(++controllers, ':') : nullptr;
    if (!group) continue;
    *group++ = 0;
    if (!*controllers || std::strstr(controllers, "memory")) add(root, *controllers, group);
  }
}

// A container may have one of the groups on its path mounted as the top one.
static char* visible_part(const char* mount, char* group) {
  for (char* part = group; part && *part; part = std::strchr(part + 1, '/')) {
    char folder[768];
    std::snprintf(folder, sizeof folder, "%s%.500s", mount, part);
    if (!access(folder, F_OK)) return part;
  }
  return group;
}

void ContainerLimits::add(const char* root, bool version_1, char* group) {
  constexpr u64 NONE = u64{1} << 62;  // version 1 writes "none" as a huge number
  char mount[256];
  std::snprintf(mount, sizeof mount, "%.200s/sys/fs/cgroup%s", root, version_1 ? "/memory" : "");
  group = visible_part(mount, std::strcmp(group, "/") ? group : group + 1);
  ContainerLimit found{UNLIMITED, UNLIMITED, version_1, ""}, outermost = found;
  u64 lowest = NONE;
  for (char* end = std::strchr(group, 0); end; end = std::strrchr(group, '/')) {
    *end = 0;
    std::snprintf(found.folder, sizeof found.folder, "%s%.500s", mount, group);
    auto read = [&](const char* name) {
      return parse_number(FileText<>(found.folder, name).text, UNLIMITED);
    };
    FileText<> most(found.folder, version_1 ? "/memory.limit_in_bytes" : "/memory.max");
    found.kill_limit = parse_number(most.text, UNLIMITED);
    found.limit = std::min(found.kill_limit, version_1 ? UNLIMITED : read("/memory.high"));
    if (*most.text) outermost = found;
    if (*most.text && !*own_.folder) own_ = found;
    if (found.limit < NONE && count < MOST) limits[count++] = found;
    lowest = std::min(lowest, found.limit);
  }
  if (!version_1 || !*outermost.folder || count == MOST) return;
  // On ECS the task's limit is on a group above those that are mounted.
  FileText<8 * KiB> stat(outermost.folder, "/memory.stat");
  outermost.limit = outermost.kill_limit = number_after(stat.text, "hierarchical_memory_limit ");
  if (outermost.limit && outermost.limit < lowest) limits[count++] = outermost;
}

const ContainerLimit* ContainerLimits::tightest() const {
  const ContainerLimit* found = nullptr;
  for (int i = 0; i < count; ++i)
    if (!found || limits[i].limit <= found->limit) found = &limits[i];
  return found && found->limit < machine_memory() ? found : nullptr;
}

u64 ContainerLimits::swap_room(u64 room) const {
  ContainerLimit group = own_;
  auto read = [&](const char* name, u64 otherwise) {
    return parse_number(FileText<>(group.folder, name).text, otherwise);
  };
  if (!room || !*group.folder) return room;
  if (group.version_1) {
    if (!read("/memory.swappiness", 1)) return 0;
    FileText<8 * KiB> stat(group.folder, "/memory.stat");
    u64 both = number_after(stat.text, "hierarchical_memsw_limit ");
    u64 taken = number_after(stat.text, "hierarchical_memory_limit ") +
                number_after(stat.text, "total_swap ");
    return both ? std::min(room, minus(both, taken)) : room;
  }
  for (char* end = std::strchr(group.folder, 0); end; end = std::strrchr(group.folder, '/')) {
    *end = 0;
    room =
        std::min(room, minus(read("/memory.swap.max", UNLIMITED), read("/memory.swap.current", 0)));
  }
  return room;
}

u64 ContainerLimits::oom_kills() const {
  const char* name = own_.version_1 ? "/memory.oom_control" : "/memory.events";
  FileText<16 * KiB> counts(*own_.folder ? own_.folder : "/proc/vmstat", *own_.folder ? name : "");
  const char* key = "\noom_kill ";
  return std::strstr(counts.text, key) ? number_after(counts.text, key) : UNLIMITED;
}

u64 machine_memory() { return number_after(FileText<>("/proc/meminfo").text, "MemTotal:") * KiB; }

bool has_room_for_pages(u64 nbytes) {
  u64 needed = nbytes + 16 * MiB;  // enough is left to report a refusal
  FileText<2 * KiB> host("/proc/meminfo");
  u64 available = number_after(host.text, "MemAvailable:") * KiB;
  u64 free_swap = number_after(host.text, "SwapFree:") * KiB;
  if (available && available + free_swap < needed) return false;
  ContainerLimits container("");
  return std::all_of(container.limits, container.limits + container.count, [&](auto& each) {
    if (minus(each.limit, each.charged()) >= needed) return true;
    return container.swap_room(free_swap) >= minus(needed, each.room_before_kill());
  });
}

}  // namespace dm
