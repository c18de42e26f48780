#include "os/stillness.hpp"

#include <dirent.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include <fstream>
#include <memory>

#include "os/thread.hpp"

namespace dm {

// A device, or I/O that is under way, writes to the pages that it was given.
static bool may_have_lent_pages() {
  FileText<4 * KiB> status("/proc/self/status");
  if (!std::strstr(status.text, "\nVmPin:")) return true;  // the system does not say
  if (number_after(status.text, "\nVmPin:") || number_after(status.text, "\nVmLck:")) return true;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    auto has = [&](const char* mark) { return line.find(mark) != line.npos; };
    bool is_device = has(" /dev/") && !has(" /dev/shm/") && !has(" /dev/zero");
    if (is_device || has("[aio]") || has("[io_uring]")) return true;
  }
  return !maps.eof();
}

// Our own threads touch no block, and hold no lock while they sleep. So theirs may be timed waits.
bool Stillness::are_all_waiting(Switches& switches) {
  std::unique_ptr<DIR, int (*)(DIR*)> tasks(opendir("/proc/self/task"), closedir);
  if (!tasks) return false;
  char own[16] = "";
  if (readlink("/proc/self", own, sizeof own - 1) < 0) return false;
  while (dirent* task = readdir(tasks.get())) {
    if (*task->d_name == '.' || !std::strcmp(task->d_name, own)) continue;
    std::string folder = std::string("/proc/self/task/") + task->d_name;
    long call = -1;
    unsigned long operation = 0, timeout = 0;
    FileText<> line(folder.c_str(), "/syscall");
    if (std::sscanf(line.text, "%ld %*x %lx %*x %lx", &call, &operation, &timeout) != 3 ||
        call != SYS_futex)
      return false;
    FileText<4 * KiB> status(folder.c_str(), "/status");
    std::string_view name(status.text, std::strcspn(status.text, "\n"));
    if (timeout && name == std::string("Name:\t") + BackgroundThread::NAME) continue;
    unsigned long command = operation & FUTEX_CMD_MASK;
    bool waits = command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET;
    if (!waits || !(operation & FUTEX_PRIVATE_FLAG) || timeout) return false;
    if (!std::strstr(status.text, "\nState:\tS") || !std::strstr(status.text, "\nnonvoluntary"))
      return false;
    switches[parse_number(task->d_name, 0)] =
        number_after(status.text, "\nvoluntary_ctxt_switches:") +
        number_after(status.text, "\nnonvoluntary_ctxt_switches:");
  }
  return true;
}

// A signal wakes the main thread to run Python's handlers, so only that one can be sure.
Stillness::Stillness() {
  if (syscall(SYS_gettid) != getpid()) return;
  for (int tries = 0; tries < 25 && !was_still_; ++tries) {
    if (tries) usleep(2000);
    switches_.clear();
    was_still_ = are_all_waiting(switches_);
  }
  was_still_ = was_still_ && !may_have_lent_pages();
}

// One look is not of one instant. Two that agree are.
bool Stillness::holds() const {
  for (int tries = 0; was_still_ && tries < 25; ++tries, usleep(2000))
    if (Switches now; are_all_waiting(now)) return now == switches_;
  return false;
}

}  // namespace dm
