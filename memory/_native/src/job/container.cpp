#include "job/container.hpp"

#include "os/processes.hpp"

namespace dm {

Container::Container(const char* root)
    : limits(root),
      is_sandbox(is_gvisor()),
      size(limits.tightest() ? limits.tightest()->limit : machine_memory()) {
  if (const ContainerLimit* found = limits.tightest()) group_ = *found;
}

bool Container::is_all_for(u64 job_limit) const {
  // gVisor's figures for single processes cannot be added up.
  return is_sandbox || (*group_.folder && job_limit > size / 2);
}

std::optional<ContainerUse> Container::use() const {
  if (is_sandbox) {
    FileText<2 * KiB> info("/proc/meminfo");
    u64 both = number_after(info.text, "AnonPages:") * KiB;  // which there includes the tmpfs
    u64 shared = std::min(both, number_after(info.text, "Shmem:") * KiB);
    return both ? std::optional(ContainerUse{both - shared, shared, 0, 0}) : std::nullopt;
  }
  // One file, and no subtraction of the cache, which under heavy I/O changes between two reads.
  FileText<8 * KiB> stat(group_.folder, "/memory.stat");
  std::string text = std::string("\n") + stat.text, prefix = group_.version_1 ? "\ntotal_" : "\n";
  auto has = [&](const char* key) { return text.find(prefix + key + " ") != text.npos; };
  auto read = [&](const char* key) {
    return number_after(text.c_str(), (prefix + key + " ").c_str());
  };
  const char* anonymous = group_.version_1 ? "rss" : "anon";
  if (!has(anonymous)) return std::nullopt;
  ContainerUse use{read(anonymous), read("shmem")};
  u64 not_cache = read("active_anon") + read("inactive_anon") + read("unevictable");
  use.locked_files = std::min(read("unevictable"), minus(not_cache, use.anonymous + use.shared));
  if (group_.version_1) return use;
  use.kernel =
      has("kernel")  // from Linux 5.18
          ? minus(read("kernel"), read("slab_reclaimable"))
          : read("kernel_stack") + read("pagetables") + read("percpu") + read("slab_unreclaimable");
  use.kernel += read("sock");
  return use;
}

}  // namespace dm
