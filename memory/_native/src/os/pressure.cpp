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

u64 ContainerLimit::room_before_kill(u64 free_swap) const {
  FileText<8 * KiB> stat(folder, "/memory.stat");
  u64 reclaimable = 0;
  for (const char* key :
       {version_1 ? "total_inactive_file " : "inactive_file ",
        version_1 ? "total_active_file " : "\nactive_file ", "\nslab_reclaimable "})
    reclaimable += number_after(stat.text, key);
  u64 swap = parse_number(FileText<>(folder, "/memory.swap.max").text, UNLIMITED);
  return minus(std::min(kill_limit, u64{1} << 62) + std::min(swap, free_swap),
               minus(charged(), reclaimable));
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

void ContainerLimits::add(const char* root, bool version_1, char* group) {
  for (char* end = std::strchr(group, 0); end && count < MOST; end = std::strrchr(group, '/')) {
    *end = 0;
    ContainerLimit& found = limits[count];
    found.version_1 = version_1;
    std::snprintf(found.folder, sizeof found.folder, "%.200s/sys/fs/cgroup%s%.500s", root,
                  version_1 ? "/memory" : "", group);
    auto read = [&](const char* name) {
      return parse_number(FileText<>(found.folder, name).text, UNLIMITED);
    };
    found.kill_limit = read(version_1 ? "/memory.limit_in_bytes" : "/memory.max");
    found.limit = std::min(found.kill_limit, version_1 ? UNLIMITED : read("/memory.high"));
    count += found.limit < u64{1} << 62;  // version 1 writes "none" as a huge number
  }
}

bool has_room_for_pages(u64 nbytes) {
  u64 needed = nbytes + 16 * MiB;  // enough is left to report a refusal
  FileText<2 * KiB> host("/proc/meminfo");
  u64 available = number_after(host.text, "MemAvailable:") * KiB;
  u64 free_swap = number_after(host.text, "SwapFree:") * KiB;
  if (available && available + free_swap < needed) return false;
  ContainerLimits container("");
  return std::all_of(container.limits, container.limits + container.count, [=](auto& each) {
    return minus(each.limit, each.charged()) >= needed ||
           each.room_before_kill(free_swap) >= needed;
  });
}

}  // namespace dm
