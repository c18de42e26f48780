#include "record/channel_writer.hpp"

#include <csignal>

#include "os/fork.hpp"
#include "os/text.hpp"
#include "pool/frames.hpp"
#include "record/sampler.hpp"
#include "record/stacks.hpp"

namespace dm {

void ChannelWriter::open(ChannelHub& hub, Channel& channel) {
  std::lock_guard<std::mutex> held(mutex);
  sampler.open(channel.heap);
  u32 last_old = count_ ? last_old_stack_ : forget_stacks();
  EventsLock events(events_mutex);
  last_old_stack_ = last_old;
  if (!count_) ++process.listeners;
  outlets_[count_++] = {&hub, &channel};
  epoch_ = ++epochs_;
}

void ChannelWriter::close() {
  std::lock_guard<std::mutex> held(mutex);
  close_with_mutex_held();
}

void ChannelWriter::close_with_mutex_held() {
  sampler.close();
  EventsLock events(events_mutex);
  if (std::exchange(count_, 0)) --process.listeners;
  epoch_ = 0;
}

void ChannelWriter::push(Lock& lock, const Event& event) {
  const auto& [action, place, address, stream, time_ns, charge] = event;
  u32 stack = charge.stack ? charge.stack->id : 0;
  if (action <= Action::FreeCompleted && stack && stack <= last_old_stack_) return;
  bool is_gone = action == Action::Free || action == Action::FreeCompleted;
  bool counts = (action == Action::Alloc || is_gone) && stack && charge.stack->noted_in == epoch_;
  for (int i = 0; i < count_; ++i) {
    Channel& channel = *outlets_[i].channel;
    if (counts)
      channel.heap.add_alone(charge.stack->site, is_gone ? -charge.nbytes : charge.nbytes);
    u64 written = channel.events_written.load(std::memory_order_relaxed);
    u64 unread = written - channel.events_read.load(std::memory_order_acquire);
    if (unread == Channel::EVENTS / 4 || unread >= Channel::EVENTS / 2) Wait::queue(lock);
    if (unread >= Channel::EVENTS) {
      ++channel.lost;
      continue;
    }
    channel.events[written % Channel::EVENTS] = {
        minus(time_ns, outlets_[i].hub->start_ns) << 8 | u8(action),
        address,
        charge.nbytes,
        stack,
        charge.tags ? charge.tags->id : 0,
        u32(place),
        u32(stream ^ stream >> 32)};
    channel.events_written.store(written + 1, std::memory_order_release);
  }
}

template <typename HasRoom>
bool ChannelWriter::wait_until(Outlet& outlet, HasRoom&& has_room) {
  constexpr double STEP = 0.01;
  // Steps are counted, since the clock also runs while the whole job is suspended.
  for (int step = 0; step < 300; ++step) {
    u32 reads = outlet.channel->reads;
    if (!outlet.hub->is_open || reads == outlet.stalled_at) return has_room();
    if (has_room()) return true;
    outlet.hub->ring();
    double end = seconds_now() + STEP;
    for (double left = STEP; left > 0 && outlet.channel->reads == reads; left = end - seconds_now())
      sleep_while(outlet.channel->reads, reads, left, true);
  }
  outlet.stalled_at = outlet.channel->reads;
  return has_room();
}

void ChannelWriter::Wait::queue(Lock& lock) {
  static thread_local Wait own;
  if (!std::exchange(own.queued, true)) lock.destroy_afterwards(&own);
}

void ChannelWriter::Wait::destroy() {
  int before = errno;
  queued = false;
  std::lock_guard<std::mutex> held(channels.mutex);
  bool is_read = false;
  for (int i = 0; i < channels.count_; ++i) {
    Outlet& outlet = channels.outlets_[i];
    Channel& channel = *outlet.channel;
    auto has_room = [&] {
      return channel.events_written - channel.events_read < Channel::EVENTS / 2;
    };
    if (has_room())
      outlet.hub->ring();
    else
      wait_until(outlet, has_room);
    is_read |= outlet.hub->is_open;
  }
  if (!is_read) channels.close_with_mutex_held();
  errno = before;
}

void ChannelWriter::note(Outlet& outlet, const std::string& line) {
  Channel& channel = *outlet.channel;
  if (!std::exchange(outlet.is_populated, true))  // so that no page faults under the lock
    populate(Range{address_of(channel.events), address_of(channel.notes)}.outer(SYSTEM_PAGE));
  u64 written = channel.notes_written;
  auto has_room = [&] { return written + line.size() - channel.notes_read <= Channel::NOTE_BYTES; };
  if (line.size() > Channel::NOTE_BYTES || !wait_until(outlet, has_room)) return;
  u64 start = written % Channel::NOTE_BYTES;
  u64 first_part = line.copy(channel.notes + start, Channel::NOTE_BYTES - start);
  line.copy(channel.notes, line.size(), first_part);
  channel.notes_written = written + line.size();
}

static std::string describe(const Ledger& ledger) { return "\"name\":" + json_string(ledger.name); }

static std::string describe(const TagSet& set) {
  std::string names;
  for (const Tag* tag : set.tags) names += (names.empty() ? "" : ",") + json_string(tag->name);
  return "\"names\":[" + names + "]";
}

static std::string describe(const Stack& stack) {
  return "\"module\":" + json_string(stack.module()) + ",\"role\":" + json_string(stack.role()) +
         "," + json_frames(split_frames(stack.frames()));
}

void ChannelWriter::note_all(const Ledger& ledger, const Charge& charge) try {
  std::lock_guard<std::mutex> held(mutex);
  auto add = [&](const char* kind, const auto* each) {
    if (!each || !count_ || each->noted_in == epoch_) return;
    std::string line = "{\"note\":" + json_string(kind) + "," + json_field("id", each->id) +
                       describe(*each) + "}\n";
    for (int i = 0; i < count_; ++i) note(outlets_[i], line);
    each->noted_in = epoch_.load();
  };
  add("place", &ledger);
  add("tags", charge.tags);
  if (const Stack* stack = charge.stack; stack && count_ && stack->noted_in != epoch_)
    stack->site = sampler.site_of_blocks(stack->frames());
  add("stack", charge.stack);
} catch (const std::bad_alloc&) {  // the events go without their names
}

void ChannelWriter::note_death(u32 pid, int signal) try {
  // Those are how a pool ends its workers, and a pipeline its commands.
  if (signal == SIGTERM || signal == SIGINT || signal == SIGPIPE || signal == SIGHUP) return;
  std::lock_guard<std::mutex> held(mutex);
  for (int i = 0; i < count_; ++i)
    note(outlets_[i], "{\"note\":\"death\"," + json_field("pid", pid) +
                          json_field("time", minus(nanoseconds_now(), outlets_[i].hub->start_ns)) +
                          "\"signal\":" + std::to_string(signal) + "}\n");
} catch (const std::bad_alloc&) {
}

ChannelWriter& channels = *new ChannelWriter;

static void after_fork(bool in_child) {
  if (in_child) channels.close_with_mutex_held();  // they are the parent's
  channels.mutex.unlock();
}

static ForkHandlers fork_handlers(ForkStage::Channels, [] { channels.mutex.lock(); }, after_fork);

}  // namespace dm
