// Reading a small file with no malloc.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include "os/numbers.hpp"

namespace dm {

// The start of a small file, such as those in /proc. It is empty if it cannot be read.
template <u64 MOST = 128>
struct FileText {
  explicit FileText(const char* folder, const char* name = "") {
    char path[1024];
    bool fits = std::snprintf(path, sizeof path, "%s%s", folder, name) < int(sizeof path);
    int file = fits ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    for (ssize_t more; file >= 0 && (more = read(file, text + size, MOST - 1 - size)) > 0;) {
      size += more;
      if (more < 2048) break;  // /proc gives about a page at a time
    }
    text[size] = 0;
    if (file >= 0) close(file);
  }

  char text[MOST];
  u64 size = 0;
};

}  // namespace dm
