// The calling thread's stack, with the torch module that it is in, and the thread that learns the
// modules' names.
//
// Which module is which, and which block is a parameter or a gradient, only Python can tell. An
// allocation may run none, so it asks the census thread, and waits for a bounded time. The program
// then stands still while it is looked at, and its own threads never run our Python.
#pragma once

#include <unordered_set>

#include "record/stacks.hpp"
#include "os/thread.hpp"

namespace dm {

class Census {
 public:
  // These two are set once. The first takes the interpreter lock, and has Python look at the
  // program. The second has the main thread call `ask` as soon as it runs Python again.
  void (*take)(bool asked) = nullptr;
  bool (*ask_from_main_thread)() = nullptr;

  std::atomic<bool> on{false};
  std::atomic<bool> sees_steps{false};  // an optimizer's hook labels the gradients
  std::atomic<bool> scheduled{false};   // `ask_from_main_thread` is under way
  // The outermost module of the thread that waits. Only `take` may use it, and by an exchange.
  std::atomic<const void*> running_module{nullptr};
  std::mutex mutex;  // guards the three tables. It is held for no other lock.

  // The caller must not hold the interpreter lock. `needed` overrules the budget.
  void ask(const void* module, bool needed = false);

  // Modules have come or gone. The thread looks once that has stopped for a moment.
  void note_change();

  // Without the interpreter lock.
  void stop();
  void after_fork_in_child();
  void name_module(const void* module, const std::string& path, bool has_run);
  bool forget_module(const void* module);

  // Its instances hold nothing, and may be made for each call, as a loss often is.
  void add_bare_class(const char* name);

  // The path of the innermost module that has one. Equal addresses mean equal paths.
  const char* visit(const Caller& caller);

 private:
  struct Module {
    const std::string* path = nullptr;
    bool has_run = false;
  };

  const char* find_path(const Caller& caller, bool& is_new);

  // Gradients are there to be seen when backward returns. On a device it has threads of its own,
  // which have no frames.
  void note_backward(const Caller& caller);
  bool start();
  static void* run(void* self);

  std::mutex* asking_ = new std::mutex;  // guards the next three fields
  BackgroundThread thread_;
  bool running_ = false;
  Budget budget_{0.01, 1};

  std::atomic<u32> asked_{0}, answered_{0}, calls_{0};
  std::atomic<double> changed_at_{0}, next_look_{0};
  std::atomic<bool> has_seen_backward_{false};

  std::unordered_map<const void*, Module> modules_;
  std::unordered_set<std::string> paths_;  // never freed, like tags
  std::unordered_set<const char*> bare_classes_;
};

extern Census& census;

// With a reference for the caller; null if there is no memory for it.
Stack* current_stack();

}  // namespace dm
