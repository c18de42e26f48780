#include "os/processes.hpp"

#include <sys/stat.h>

namespace dm {

// False if the file cannot be opened.
static bool for_each_line(const std::string& path, const std::function<void(char*)>& visit) {
  FILE* file = std::fopen(path.c_str(), "re");
  if (!file) return false;
  char line[5 * KiB];
  while (std::fgets(line, sizeof line, file)) {
    line[std::strcspn(line, "\n")] = 0;
    visit(line);
  }
  std::fclose(file);
  return true;
}

u32 own_pid_in_proc() {
  char number[16] = "";
  return readlink("/proc/self", number, sizeof number - 1) < 0 ? 0 : parse_number(number, 0);
}

u64 proc_mount() {
  struct stat status;
  return stat("/proc/self", &status) ? 0 : status.st_dev;
}

u64 pid_namespace(const std::string& folder) {
  struct stat status;
  return stat((folder + "/ns/pid").c_str(), &status) ? 0 : status.st_ino;
}

std::string process_name(u32 pid) {
  std::string folder = process_folder(pid);
  FileText<> command(folder.c_str(), "/comm");
  std::string name(command.text, std::strcspn(command.text, "\n"));
  if (name.rfind("python", 0)) return name;
  FileText<KiB> line(folder.c_str(), "/cmdline");
  for (char* word = line.text; (word = std::strchr(word, 0) + 1) < line.text + line.size;) {
    if (!std::strcmp(word, "-c")) break;
    if (*word && *word != '-') return std::strrchr(word, '/') ? std::strrchr(word, '/') + 1 : word;
  }
  return "python";
}

bool is_gvisor() {
  static std::atomic<int> known{-1};
  if (known >= 0) return known;
  FileText<4 * KiB> status("/proc/self/status");
  if (!std::strstr(status.text, "VmRSS:")) return false;
  return (known = !std::strstr(status.text, "RssAnon:"));  // which Linux has from 4.5
}

ProcessState::ProcessState(u32 pid) {
  FileText<KiB> stat(process_folder(pid).c_str(), "/stat");
  char* at = std::strrchr(stat.text, ')');
  if (!at || !at[1] || !at[2]) return;
  state = at[2];
  at += 3;
  u64 fields[29] = {};  // by their numbers in proc(5)
  for (int number = 4; number < 29; ++number) fields[number] = std::strtoull(at, &at, 10);
  constexpr u64 FORKED_WITHOUT_EXEC = 0x40;
  parent = fields[4];
  has_executed = !(fields[9] & FORKED_WITHOUT_EXEC);
  faults = fields[10];
  ticks = fields[14] + fields[15];
  threads = fields[20];
  started = fields[22];
  stack = fields[28];
}

ProcessCounters::ProcessCounters(u32 pid) : ProcessState(pid), inner_pid(pid) {
  FileText<16 * KiB> status(process_folder(pid).c_str(), "/status");
  auto bytes = [&](const char* key) { return number_after(status.text, key) * KiB; };
  size = bytes("\nVmSize:");
  anonymous = bytes(std::strstr(status.text, "\nRssAnon:") ? "\nRssAnon:" : "\nVmRSS:");
  shared = bytes("\nRssShmem:");
  files = bytes("\nRssFile:");
  page_tables = bytes("\nVmPTE:");
  wakes = number_after(status.text, "\nvoluntary_ctxt_switches:");
  for (const char* key : {"\nSigCgt:", "\nSigBlk:"})
    if (char* at = std::strstr(status.text, key))
      handled_signals |= std::strtoull(at + std::strlen(key), nullptr, 16);
  if (char* at = std::strstr(status.text, "\nNSpid:"))
    for (at += std::strlen("\nNSpid:"); *at == '\t';) inner_pid = std::strtoul(at + 1, &at, 10);
}

namespace {

// One entry of the file `smaps`.
struct Mapping {
  Mapping() = default;

  explicit Mapping(const char* heading) {
    unsigned major = 0, minor = 0;
    int name = 0;
    std::sscanf(heading, "%llx-%*x %*s %*x %x:%x %llu %n", &address, &major, &minor, &inode, &name);
    device = u64{major} << 32 | minor;
    if (name && inode) path = heading + name;
  }

  void read_field(const char* line) {
    auto read = [&](std::string_view name, u64& field) {
      if (*line == name[0] && !std::strncmp(line, name.data(), name.size()))
        field = std::strtoull(line + name.size(), nullptr, 10) * KiB;
    };
    read("Rss:", rss);
    read("Pss:", pss);
    read("Pss_Dirty:", dirty_pss);
    read("Shared_Dirty:", shared);
    read("Anonymous:", anonymous);
    read("LazyFree:", lazily_freed);
  }

  bool is_anonymous_file() const {
    for (const char* start : {"/memfd:", "/dev/zero", "/SYSV", "[anon_shmem"})
      if (!path.rfind(start, 0)) return true;
    return false;
  }

  u64 share_of(u64 part_of_rss) const { return u64(double(pss) * part_of_rss / rss); }

  unsigned long long address = 0, inode = 0;
  std::string path;
  u64 device = 0, rss = 0, pss = 0, shared = 0, anonymous = 0, lazily_freed = 0,
      dirty_pss = UNLIMITED;
};

std::set<u64> devices_in_memory(u32 pid) {
  std::set<u64> devices;
  for_each_line(process_folder(pid) + "/mountinfo", [&](char* line) {
    unsigned major = 0, minor = 0;
    bool is_memory = std::strstr(line, " - tmpfs ") || std::strstr(line, " - ramfs ");
    if (is_memory && std::sscanf(line, "%*s %*s %u:%u", &major, &minor) == 2)
      devices.insert(u64{major} << 32 | minor);
  });
  return devices;
}

}  // namespace

Mappings::Mappings(u32 pid, const std::function<bool(u64)>& is_pool) {
  std::set<u64> in_memory = devices_in_memory(pid);
  auto add = [&](const Mapping& each) {
    if (each.is_anonymous_file()) anonymous_files.insert(each.path);
    if (!each.rss) return;
    anonymous_rss += each.anonymous;
    if (each.path.empty()) {
      bool ours = is_pool(each.address);
      (ours ? pool : other) += each.pss;
      if (ours) pool_rss += each.rss;
      if (ours) pool_shared += each.shared;
      if (!ours) other_own += minus(each.rss, each.shared);
      lazily_freed += each.share_of(each.lazily_freed);
      anonymous += minus(each.pss, each.share_of(each.lazily_freed));
    } else if (each.is_anonymous_file() || in_memory.count(each.device)) {
      u64 copies = each.share_of(each.anonymous);
      shared += each.pss - copies;
      other += copies;
      anonymous += copies;
    } else {
      u64 written = each.dirty_pss == UNLIMITED ? each.share_of(each.anonymous)  // before Linux 6.0
                                                : std::min(each.anonymous, each.dirty_pss);
      anonymous += written;
      mapped_files += each.pss;
      files[each.path].resident += each.pss;
      files[each.path].written += written;
    }
  };
  Mapping last;
  for_each_line(process_folder(pid) + "/smaps", [&](char* line) {
    is_readable = true;
    if (*line >= 'A' && *line <= 'Z') return last.read_field(line);
    add(last);
    last = Mapping(line);
  });
  add(last);
}

}  // namespace dm
