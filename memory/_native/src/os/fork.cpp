#include "os/fork.hpp"

#include <pthread.h>

namespace dm {

constexpr int STAGES = int(ForkStage::JobRow) + 1;
static void (*before_fork[STAGES])();
static void (*after_fork[STAGES])(bool);

static void run_before() {
  for (auto handler : before_fork)
    if (handler) handler();
}

template <bool IN_CHILD>
static void run_after() {
  for (int stage = STAGES; stage--;)
    if (after_fork[stage]) after_fork[stage](IN_CHILD);
}

ForkHandlers::ForkHandlers(ForkStage stage, void (*before)(), void (*after)(bool)) {
  [[maybe_unused]] static int once = pthread_atfork(run_before, run_after<false>, run_after<true>);
  before_fork[int(stage)] = before;
  after_fork[int(stage)] = after;
}

}  // namespace dm
