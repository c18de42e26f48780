// Unnamed files in a folder, whose pages the kernel may write out and drop.
//
// A write through a mapping cannot fail with an error, only with SIGBUS. So a file's space is
// reserved before it is mapped, and a folder is refused if its file system would not keep to that.
#pragma once

#include <string>

#include "os/system.hpp"

namespace dm {

// A descriptor, or -1 with the cause in errno. Only this user can read the file.
int create_unnamed_file(const std::string& folder);

// What may still be taken of a disk. A twentieth of it, up to 1 GiB, is left to other files.
u64 disk_room(const std::string& folder);

// Gives a file's offsets their space, if that leaves the disk its room. Otherwise the cause is in
// errno, and a part may have been reserved.
bool reserve_on_disk(int descriptor, Range offsets);

// Empty if the folder will do.
std::string why_not_a_disk(const std::string& folder);

// What a process and the children that it has waited for have made the disks do.
struct DiskTraffic {
  u64 read = 0, written = 0;
  u64 cancelled = 0;  // counted as written, and dropped before it was

  void add_process(u32 pid);
};

}  // namespace dm
