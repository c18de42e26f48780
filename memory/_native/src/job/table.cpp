#include "job/table.hpp"

#include "os/processes.hpp"
#include "os/shared_file.hpp"

namespace dm {

constexpr u64 TABLE_SIZE = round_up(sizeof(JobTable), 64 * KiB);
constexpr u64 VERSION = 1;  // of what the fields mean
constexpr u64 LAYOUT =
    mix(mix(mix(VERSION, sizeof(JobTable)), sizeof(MemberArea)), sizeof(Channel));

u64 JobTable::level(Level which) {
  u64 lowest = std::min<u64>(ceilings[which], levels[which]);
  for_each_row([&](u32, JobRow& row) { lowest = std::min<u64>(lowest, row.levels[which]); });
  return lowest;
}

u64 JobTable::claimed() {
  u64 total = 0;
  for_each_row([&](u32, JobRow& row) { total += row.claimed; });
  return total;
}

SharedMapping::SharedMapping(Range range) : range_(range) { advise(range, MADV_DONTDUMP); }

static Range map_start(int descriptor, u64 whole) {
  bool is_file = descriptor >= 0;
  void* mapped = mmap(nullptr, is_file ? TABLE_SIZE : whole, READ_WRITE,
                      MAP_SHARED | MAP_NORESERVE | (is_file ? 0 : MAP_ANONYMOUS), descriptor, 0);
  if (mapped == MAP_FAILED) return {};
  Range table{address_of(mapped), address_of(mapped) + TABLE_SIZE};
  if (!is_file) unmap({table.to, table.from + whole});
  return table;
}

std::shared_ptr<JobFile> JobFile::create(bool with_channels, int& descriptor) {
  u64 area_size = Area::HEAD + (with_channels ? round_up(sizeof(Channel), 64 * KiB) : 0);
  rlimit most;
  getrlimit(RLIMIT_FSIZE, &most);
  u64 capacity = std::min<u64>(minus(most.rlim_cur, TABLE_SIZE) / area_size, JobTable::ROWS);
  descriptor = capacity ? SharedFile::create(NAME) : -1;
  if (descriptor >= 0 && ftruncate(descriptor, TABLE_SIZE + capacity * area_size))
    close(std::exchange(descriptor, -1));
  if (descriptor < 0) capacity = 64;
  Range range = map_start(descriptor, TABLE_SIZE + capacity * area_size);
  if (!range.size()) return nullptr;
  auto file = std::make_shared<JobFile>(range);
  JobTable& table = file->table();
  table.layout = LAYOUT;
  table.area_size = area_size;
  table.capacity = capacity;
  table.is_named = descriptor >= 0;
  table.proc_mount = proc_mount();
  table.founder = own_pid_in_proc();
  table.founder_started = ProcessState(table.founder).started;
  for (int which = 0; which < LEVELS; ++which)
    table.levels[which] = table.ceilings[which] = UNLIMITED;
  return file;
}

std::shared_ptr<JobFile> JobFile::open(int descriptor) {
  struct stat status;
  bool is_large = !fstat(descriptor, &status) && u64(status.st_size) > TABLE_SIZE;
  Range range = is_large ? map_start(descriptor, 0) : Range{};
  auto file = range.size() ? std::make_shared<JobFile>(range) : nullptr;
  if (file && file->table().layout == LAYOUT) return file;
  if (file || !is_large) errno = EPROTO;
  return nullptr;
}

Area JobFile::map_area(u32 row, bool with_channel) const {
  u64 area_size = table().area_size;
  if (row >= table().capacity) return {};
  // With an old size of 0, mremap maps the same file again from that page on.
  u64 skipped = SYSTEM_PAGE + row * area_size, size = with_channel ? area_size : Area::HEAD;
  void* last_page = pointer(mapping_.range().to - SYSTEM_PAGE);
  long mapped = syscall(SYS_mremap, last_page, 0, skipped + size, MREMAP_MAYMOVE, 0);
  if (mapped == -1) return {};
  u64 start = mapped + skipped;
  unmap({u64(mapped), start});
  return Area({start, start + size});
}

}  // namespace dm
