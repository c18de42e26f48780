#include "record/stacks.hpp"

#include "os/fork.hpp"

namespace dm {

StackTable& stacks = *new StackTable;

struct InternedStack final : Stack {
  void destroy() override;
};

void InternedStack::destroy() {
  if (drop_unless_last()) return;
  std::unique_lock<std::mutex> guard(stacks.mutex);
  if (--references) return;
  if (id > stacks.forgotten) {
    stacks.by_text.erase(text);
    stacks.bytes -= text.size();
  }
  delete this;
  // malloc would keep the memory of a recording that has ended.
  if (process.stack_users || stacks.most_bytes - stacks.bytes < 8 * MiB + stacks.bytes) return;
  stacks.most_bytes = stacks.bytes;
  guard.unlock();
  trim_malloc();
}

static ForkHandlers fork_handlers(
    ForkStage::Stacks, [] { stacks.mutex.lock(); }, [](bool) { stacks.mutex.unlock(); });

Stack* intern_stack(const std::string& text) {
  std::lock_guard<std::mutex> guard(stacks.mutex);
  if (auto found = stacks.by_text.find(text); found != stacks.by_text.end())
    return add_reference(found->second);
  auto stack = std::make_unique<InternedStack>();
  stack->text = text;
  stack->id = ++stacks.made;
  stacks.by_text.emplace(stack->text, stack.get());
  stacks.most_bytes = std::max(stacks.most_bytes, stacks.bytes += text.size());
  return stack.release();
}

Stack* find_cached_stack(u64 key) {
  std::lock_guard<std::mutex> guard(stacks.mutex);
  auto found = stacks.by_caller.find(key);
  return found == stacks.by_caller.end() ? nullptr : add_reference(found->second);
}

static void shrink_stack_cache(u64 most_bytes) {
  for (;;) {
    std::unique_lock<std::mutex> guard(stacks.mutex);
    if (stacks.cached_bytes <= most_bytes) return;
    Stack* stack = stacks.by_caller.extract(stacks.cached_keys.front()).mapped();
    stacks.cached_keys.pop_front();
    stacks.cached_bytes -= stack->text.size() + KiB;
    guard.unlock();
    stack->destroy();
  }
}

void cache_stack(u64 key, Stack* stack) {
  constexpr u64 MOST_BYTES = 40 * MiB;
  shrink_stack_cache(MOST_BYTES);
  std::lock_guard<std::mutex> guard(stacks.mutex);
  if (!process.stack_users || stacks.by_caller.count(key)) return;
  stacks.cached_keys.push_back(key);
  try {
    stacks.by_caller.emplace(key, stack);
  } catch (const std::bad_alloc&) {
    return stacks.cached_keys.pop_back();
  }
  stacks.cached_bytes += add_reference(stack)->text.size() + KiB;
}

u32 forget_stacks() {
  std::lock_guard<std::mutex> guard(stacks.mutex);
  // Not destroyed: in a forked child, that would copy the pages that they lie on.
  new (&stacks.by_text) decltype(stacks.by_text);
  new (&stacks.by_caller) decltype(stacks.by_caller);
  new (&stacks.cached_keys) decltype(stacks.cached_keys);
  stacks.bytes = stacks.most_bytes = stacks.cached_bytes = 0;
  return stacks.forgotten = stacks.made;
}

void end_stack_use() {
  if (!--process.stack_users) shrink_stack_cache(0);
}

}  // namespace dm
