#include "job/door.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "os/processes.hpp"

namespace dm {

namespace {

struct SocketName {
  explicit SocketName(const JobAddress& job) {
    std::string text = std::string(JobFile::NAME) + "-" + std::to_string(job.pid) + "-" +
                       std::to_string(job.started);
    size = offsetof(sockaddr_un, sun_path) + 1 + text.copy(name.sun_path + 1, text.size());
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name{AF_UNIX, {}};
  socklen_t size;
};

// One byte, and one descriptor.
struct Message : msghdr {
  Message() : msghdr{} {
    msg_iov = &part;
    msg_iovlen = 1;
    msg_control = control;
    msg_controllen = sizeof control;
  }

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

ucred peer_of(int connection) {
  ucred peer{0, uid_t(-1), gid_t(-1)};
  socklen_t size = sizeof peer;
  getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

// The variable that names a job may have outlived it, and its numbers be a stranger's by now.
int open_through_proc(const JobAddress& job) {
  std::string path = process_folder(job.pid) + "/task/" + std::to_string(job.thread) + "/fd/" +
                     std::to_string(job.descriptor);
  char target[64] = "";
  if (ProcessState(job.pid).started != job.started) return -1;
  if (readlink(path.c_str(), target, sizeof target - 1) < 0) return -1;
  return std::strstr(target, JobFile::NAME) ? open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
}

int ask_at_socket(const JobAddress& job) {
  int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), received = -1;
  if (connection < 0) return -1;
  if (SocketName name(job); !connect(connection, name.get(), name.size)) {
    // A watch outside this PID namespace has no number in it.
    ucred peer = peer_of(connection);
    bool is_watch = u32(peer.pid) == job.pid || !peer.uid || peer.uid == geteuid();
    pollfd reply{connection, POLLIN, 0};
    while (is_watch && poll(&reply, 1, 10'000) < 0 && errno == EINTR) continue;
    Message message;
    if (is_watch && recvmsg(connection, &message, MSG_CMSG_CLOEXEC) == 1)
      if (cmsghdr* header = CMSG_FIRSTHDR(&message); header && header->cmsg_type == SCM_RIGHTS)
        std::memcpy(&received, CMSG_DATA(header), sizeof received);
    errno = EACCES;
  }
  int cause = errno;
  close(connection);
  errno = cause;
  return received;
}

u32 own_thread_in_proc() {
  char path[64] = "";
  if (readlink("/proc/thread-self", path, sizeof path - 1) < 0) return 0;
  const char* last = std::strrchr(path, '/');
  return last ? parse_number(last + 1, 0) : 0;
}

}  // namespace

std::shared_ptr<JobFile> reach_job(const JobAddress& address) {
  int descriptor = open_through_proc(address);
  if (descriptor < 0 && (descriptor = ask_at_socket(address)) < 0) return nullptr;
  std::shared_ptr<JobFile> file = JobFile::open(descriptor);
  int cause = errno;
  close(descriptor);
  errno = cause;
  return file;
}

Door::Door(const JobTable& table, int descriptor)
    : address{table.founder, table.founder_started, own_thread_in_proc(), descriptor} {
  if (descriptor < 0) return;
  socket_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  SocketName name(address);
  if (socket_ >= 0 && (bind(socket_, name.get(), name.size) || listen(socket_, SOMAXCONN)))
    close(std::exchange(socket_, -1));
}

Door::~Door() {
  for (int each : {socket_, address.descriptor})
    if (each >= 0) close(each);
}

void Door::answer(const std::function<bool(u32)>& is_in_job) const {
  pollfd waiting{socket_, POLLIN, 0};
  for (int served = 0; served < 64 && poll(&waiting, 1, 0) == 1; ++served) {
    int connection = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (connection < 0) return;
    if (is_in_job(peer_of(connection).pid)) {
      Message message;
      cmsghdr* header = CMSG_FIRSTHDR(&message);
      header->cmsg_len = CMSG_LEN(sizeof(int));
      header->cmsg_level = SOL_SOCKET;
      header->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(header), &address.descriptor, sizeof(int));
      sendmsg(connection, &message, MSG_NOSIGNAL);  // if it fails, the caller gets an end of file
    }
    close(connection);
  }
}

}  // namespace dm
