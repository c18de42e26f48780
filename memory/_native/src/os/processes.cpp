#include "os/processes.hpp"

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

std::string process_command(u32 pid) {
  FileText<> comm(process_folder(pid).c_str(), "/comm");
  return {comm.text, std::strcspn(comm.text, "\n")};
}

ProcessCounters::ProcessCounters(u32 pid) {
  std::string folder = process_folder(pid);
  unsigned long long resident = 0, file = 0, minor = 0, start = 0;
  unsigned flags = 0;
  std::sscanf(FileText<>(folder.c_str(), "/statm").text, "%*u %llu %llu", &resident, &file);
  FileText<KiB> stat(folder.c_str(), "/stat");
  if (const char* rest = std::strrchr(stat.text, ')'))
    std::sscanf(rest,
                ") %c %*d %*d %*d %*d %*d %u %llu %*u %*u %*u %*u %*u %*d %*d %*d %*d %*d %*d %llu",
                &state, &flags, &minor, &start);
  private_rss = minus(resident, file) * SYSTEM_PAGE;
  file_rss = file * SYSTEM_PAGE;
  faults = minor;
  started = double(start) / sysconf(_SC_CLK_TCK);
  has_executed = !(flags & 0x40);  // PF_FORKNOEXEC
}

Mappings::Mappings(u32 pid, const std::function<bool(u64)>& is_pool) {
  for_each_line(process_folder(pid) + "/mountinfo", [&](char* line) {
    char device[32];
    if (std::strstr(line, " - tmpfs ") && std::sscanf(line, "%*s %*s %31s", device) == 1)
      add_memory_device(device);
  });
  for_each_line(process_folder(pid) + "/smaps", [&](char* line) {
    if (*line >= 'A' && *line <= 'Z') return read_field(line);
    add_mapping(is_pool);
    char device[32];
    int name = 0;
    unsigned long long address = 0, inode = 0;
    std::sscanf(line, "%llx-%*x %*s %*x %31s %llu %n", &address, device, &inode, &name);
    last_ = {address, name && inode ? line + name : "", name ? device : ""};
  });
  add_mapping(is_pool);
}

void Mappings::add_memory_device(const char* decimal) {
  unsigned major = 0, minor = 0;
  char hex[32];
  std::sscanf(decimal, "%u:%u", &major, &minor);
  std::snprintf(hex, sizeof hex, "%02x:%02x", major, minor);
  memory_devices_.insert(hex);
}

void Mappings::read_field(const char* line) {
  auto read = [&](std::string_view name, u64& field) {
    if (!std::strncmp(line, name.data(), name.size()))
      field = std::strtoull(line + name.size(), nullptr, 10) * KiB;
  };
  if (*line == 'R') read("Rss:", last_.rss);
  if (*line == 'A') read("Anonymous:", last_.anonymous);
  if (*line == 'P') {
    read("Pss:", last_.pss);
    read("Pss_Dirty:", last_.dirty_pss);
  }
}

bool Mappings::is_shared_memory(const Mapping& each) const {
  for (const char* start : {"/memfd:", "/dev/zero", "/SYSV", "[anon_shmem"})
    if (!each.path.rfind(start, 0)) return each.anonymous < each.rss;
  return memory_devices_.count(each.device);
}

void Mappings::add_mapping(const std::function<bool(u64)>& is_pool) {
  const Mapping& each = last_;
  if (!each.rss) return;
  private_rss += each.anonymous;
  if (each.path.empty() && is_pool(each.address)) {
    pool += each.pss;
    unreclaimable += each.pss;
    pool_rss += each.rss;
  } else if (each.path.empty()) {
    other += each.pss;
    unreclaimable += each.pss;
  } else if (is_shared_memory(each)) {
    shared += each.pss;
    unreclaimable += each.pss;
    shared_rss += each.rss - each.anonymous;
  } else {
    // A page of a private mapping that has been written, as a tuned weight is, is a copy.
    u64 share = u64(double(each.pss) * each.anonymous / each.rss);  // before Linux 6.0
    unreclaimable += each.dirty_pss == UNLIMITED ? share : std::min(each.anonymous, each.dirty_pss);
    mapped_files += each.pss;
    files[each.path] += each.pss;
  }
}

bool maps_anonymous_file(u32 pid, u64 inode) {
  bool found = false;
  std::string number = " " + std::to_string(inode) + " ";
  for_each_line(process_folder(pid) + "/maps", [&](char* line) {
    found |= std::strstr(line, number.c_str()) && std::strstr(line, "/memfd:");
  });
  return found;
}

std::vector<u32> children_of(u32 pid) {
  std::vector<u32> children;
  std::string tasks = process_folder(pid) + "/task/";
  DIR* folder = opendir(tasks.c_str());
  while (dirent* task = folder ? readdir(folder) : nullptr) {
    if (*task->d_name == '.') continue;
    FileText<4 * KiB> list((tasks + task->d_name).c_str(), "/children");
    for (char* at = list.text; u32 child = std::strtoul(at, &at, 10);) children.push_back(child);
  }
  if (folder) closedir(folder);
  return children;
}

bool runs_python(u32 pid) {
  char path[KiB] = "";
  if (readlink((process_folder(pid) + "/exe").c_str(), path, sizeof path - 1) < 0) return false;
  const char* name = std::strrchr(path, '/');
  return name && !std::strncmp(name, "/python", 7);
}

}  // namespace dm
