#include "os/disk.hpp"

#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

namespace dm {

int create_unnamed_file(const std::string& folder) {
  constexpr int FLAGS = O_RDWR | O_EXCL | O_CLOEXEC, MODE = S_IRUSR | S_IWUSR;
  int made = open(folder.c_str(), FLAGS | O_TMPFILE, MODE);
  if (made >= 0 || errno != EOPNOTSUPP) return made;
  // A container's overlay has no O_TMPFILE before Linux 6.10. A kill between these two calls leaves
  // an empty file, so the name is always the same, and the next comer removes it.
  std::string path = folder + "/.device-memory-" + std::to_string(geteuid());
  for (int tries = 0; tries < 1000; ++tries) {
    made = open(path.c_str(), FLAGS | O_CREAT, MODE);
    if (made < 0 && errno != EEXIST) break;
    if (unlink(path.c_str()) && errno != ENOENT && made < 0) break;
    if (made >= 0) break;
  }
  return made;
}

static u64 room_in(const struct statfs& disk) {
  u64 unit = disk.f_frsize;
  return minus(disk.f_bavail * unit, std::min<u64>(disk.f_blocks * unit / 20, GiB));
}

u64 disk_room(const std::string& folder) {
  struct statfs disk;
  return statfs(folder.c_str(), &disk) ? 0 : room_in(disk);
}

bool reserve_on_disk(int descriptor, Range offsets) {
  while (offsets.size()) {  // in steps, since other processes may be doing the same
    struct statfs disk;
    if (fstatfs(descriptor, &disk)) return false;
    if (room_in(disk) < offsets.size()) {
      errno = ENOSPC;
      return false;
    }
    u64 step = std::min(offsets.size(), std::max(2 * GRANULE, room_in(disk) / 64));
    if (!fallocate(descriptor, 0, offsets.from, step))
      offsets.from += step;
    else if (errno != EINTR)
      return false;
  }
  return true;
}

static bool is_device_in_memory(dev_t device) {
  char link[64], target[512] = "";
  std::snprintf(link, sizeof link, "/sys/dev/block/%u:%u", major(device), minor(device));
  if (readlink(link, target, sizeof target - 1) < 0) return false;
  return std::strstr(target, "/block/zram") || std::strstr(target, "/block/ram");
}

// An overlay hides the type of the file system that takes its writes, so it is told by behaviour.
static std::string why_not_this_file(int descriptor) {
  struct statfs disk;
  struct stat status;
  if (fstatfs(descriptor, &disk) || fstat(descriptor, &status)) return std::strerror(errno);
  u32 type = disk.f_type;
  if (type == TMPFS_MAGIC || type == RAMFS_MAGIC || is_device_in_memory(status.st_dev))
    return "it is in RAM, as a tmpfs is, so its files would count against the job all the same";
  const char* unsafe =
      ", so a write could end the program with a bus error when the disk is full; use a folder on "
      "ext4 or XFS";
  bool has_inode_table = disk.f_files;  // btrfs has none
  if (type == BTRFS_SUPER_MAGIC || (type == OVERLAYFS_SUPER_MAGIC && !has_inode_table))
    return std::string("its file system, like btrfs, takes new space for every write") + unsafe;
  if (type != EXT4_SUPER_MAGIC && type != XFS_SUPER_MAGIC && type != OVERLAYFS_SUPER_MAGIC)
    return std::string("its file system is not known to keep the space that it reserves") + unsafe;
  if (fallocate(descriptor, 0, 0, SYSTEM_PAGE) && errno != ENOSPC && errno != EDQUOT)
    return std::string("its file system cannot reserve space (") + std::strerror(errno) + ")" +
           unsafe;
  fiemap extents{};
  extents.fm_length = SYSTEM_PAGE;
  if (type == OVERLAYFS_SUPER_MAGIC && ioctl(descriptor, FS_IOC_FIEMAP, &extents))
    return "it is an overlay whose files are in RAM, or on no local disk";
  return "";
}

std::string why_not_a_disk(const std::string& folder) {
  int descriptor = create_unnamed_file(folder);
  if (descriptor < 0) {
    bool is_full = errno == ENOSPC || errno == EDQUOT;  // which may pass
    return is_full ? "" : std::string("no file can be made in it: ") + std::strerror(errno);
  }
  std::string why = why_not_this_file(descriptor);
  close(descriptor);
  return why;
}

void DiskTraffic::add_process(u32 pid) {
  FileText<> io(("/proc/" + std::to_string(pid)).c_str(), "/io");
  read += number_after(io.text, "\nread_bytes:");
  written += number_after(io.text, "\nwrite_bytes:");
  cancelled += number_after(io.text, "\ncancelled_write_bytes:");
}

}  // namespace dm
