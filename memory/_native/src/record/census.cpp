#include "record/census.hpp"

#include "os/fork.hpp"

namespace dm {

void Census::ask(const void* module, bool needed) {
  std::unique_lock<std::mutex> held(*asking_, std::try_to_lock);
  if (!held || !(needed || budget_.has_time()) || !start()) return;
  double start = seconds_now(), end = start + (needed ? 2 : 0.25);
  running_module = module;
  u32 number = ++asked_;
  thread_.wake();
  for (u32 seen; (seen = answered_) != number && seconds_now() < end;)
    sleep_while(answered_, seen, 0.01);
  running_module = nullptr;
  budget_.spend(seconds_now() - start);
  next_look_ = seconds_now() + 1;
}

void Census::note_change() {
  changed_at_ = seconds_now();
  if (std::unique_lock<std::mutex> held(*asking_, std::try_to_lock); held) start();
}

void Census::stop() {
  on = false;
  std::lock_guard<std::mutex> held(*asking_);
  thread_.stop();
  running_ = sees_steps = false;
  std::lock_guard<std::mutex> guard(mutex);
  modules_.clear();
  bare_classes_.clear();
}

void Census::after_fork_in_child() {
  asking_ = new std::mutex;
  thread_.forget();
  running_ = false;
  changed_at_ = 0;
  running_module = nullptr;
}

void Census::name_module(const void* module, const std::string& path, bool has_run) {
  std::lock_guard<std::mutex> guard(mutex);
  Module& entry = modules_[module];
  entry.path = &*paths_.insert(path).first;
  entry.has_run |= has_run;
}

bool Census::forget_module(const void* module) {
  std::lock_guard<std::mutex> guard(mutex);
  return modules_.erase(module);
}

void Census::add_bare_class(const char* name) {
  std::lock_guard<std::mutex> guard(mutex);
  bare_classes_.insert(name);
}

const char* Census::visit(const Caller& caller) {
  if (!on) return "";
  note_backward(caller);
  if (!caller.module_count) return "";
  const void* outermost = caller.modules[caller.module_count - 1];
  bool is_new;
  const char* path = find_path(caller, is_new);
  // A model may have moved to another device or type since the last look.
  bool is_due = ++calls_ % 64 == 0 && seconds_now() > next_look_;
  if ((!is_new && !is_due) || interpreter.holds_lock()) return path;
  ask(outermost);
  return find_path(caller, is_new);
}

const char* Census::find_path(const Caller& caller, bool& is_new) {
  std::lock_guard<std::mutex> guard(mutex);
  auto outermost = modules_.find(caller.modules[caller.module_count - 1]);
  is_new = outermost == modules_.end() ? !bare_classes_.count(caller.outermost_class)
                                       : !outermost->second.has_run;
  for (int i = 0; i < caller.module_count; ++i)
    if (auto found = modules_.find(caller.modules[i]); found != modules_.end())
      return found->second.path->c_str();
  return caller.outermost_class;
}

void Census::note_backward(const Caller& caller) {
  if (sees_steps.load(std::memory_order_relaxed)) return;
  if (caller.in_backward) has_seen_backward_ = true;
  if (!(caller.in_backward || (has_seen_backward_ && !caller.hash))) return;
  if (!scheduled.exchange(true) && !ask_from_main_thread()) scheduled = false;
}

bool Census::start() {
  if (on && !running_) running_ = thread_.start(run, this, 8 * MiB);
  return running_;
}

void* Census::run(void* self) {
  Census& census = *static_cast<Census*>(self);
  Budget budget(0.01, 0.5);
  for (; !census.thread_.is_stopping(); census.thread_.sleep(0.1)) {
    double now = seconds_now(), changed = census.changed_at_;
    u32 number = census.asked_;
    bool asked = number != census.answered_;
    if (!asked && (!changed || now < changed + 0.1 || !budget.has_time())) continue;
    census.changed_at_ = 0;
    census.take(asked);
    if (!asked) budget.spend(seconds_now() - now);
    census.answered_ = number;
    wake_one(census.answered_);
  }
  return nullptr;
}

Census& census = *new Census;

static void after_fork(bool in_child) {
  if (in_child) census.after_fork_in_child();
  census.mutex.unlock();
}

static ForkHandlers fork_handlers(ForkStage::Census, [] { census.mutex.lock(); }, after_fork);

Stack* current_stack() try {
  Caller caller;
  interpreter.read_caller(caller);
  const char* module = census.visit(caller);
  u64 key = mix(caller.hash, address_of(module));
  Stack* stack = find_cached_stack(key);
  if (stack && !std::strcmp(stack->module(), module)) return stack;
  if (stack) stack->destroy();  // a class has died, and another's name lies where its did
  std::string text = std::string(module) + '\0' + '\0';
  interpreter.write_frames(text);
  cache_stack(key, stack = intern_stack(text));
  return stack;
} catch (const std::bad_alloc&) {
  return nullptr;
}

}  // namespace dm
