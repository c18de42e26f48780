#include "record/recorder.hpp"

namespace dm {

class Recorder final : public Sink {
 public:
  Recorder() { process.sink = this; }

  void take(Lock& lock, Event event) override {
    event.time_ns = nanoseconds_now();
    EventsLock held(events_mutex);
    // Another place's event may have overtaken it, and readers count on the order.
    event.time_ns = last_time_ns_ = std::max(event.time_ns, last_time_ns_);
    if (event.action != Action::Cause)  // which torch's snapshots do not have
      for (Ring* ring = rings; ring; ring = ring->next) ring->push(lock, event);
    if (channels.is_open()) channels.push(lock, event);
  }

  Stack* current_stack() override { return dm::current_stack(); }

  u64 caller_hash() override {
    Caller caller;
    interpreter.read_caller(caller);
    return caller.hash;
  }

  std::string caller_frames() override {
    std::string frames;
    interpreter.write_frames(frames);
    return frames;
  }

  void introduce(const Ledger& ledger, const Charge& charge) override {
    if (channels.is_open()) channels.introduce(ledger, charge);
  }

  void before_refusal() override {
    if (!interpreter.holds_lock()) census.ask(nullptr);  // a backward pass may end here
  }

 private:
  u64 last_time_ns_ = 0;
};

static Recorder recorder;

void emit_finding(Action action, Ledger& ledger, u64 address, u64 nbytes, Stack* label) {
  Charge charge{nbytes, nullptr, label};
  recorder.introduce(ledger, charge);
  Lock lock(ledger);
  recorder.take(lock, {action, int(ledger.id), address, 0, 0, charge});
}

}  // namespace dm
