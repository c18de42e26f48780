// What happens around a fork. Each part of the library registers its own handlers.
#pragma once

namespace dm {

// Before a fork the stages run in this order, and afterwards in the opposite one. It is also the
// order in which every thread takes the locks, so a child inherits none held and nothing half done.
enum class ForkStage {
  Rejoin,
  Spill,
  Housekeeper,
  Shared,
  Cache,
  Capture,
  Debugger,
  Channels,
  Census,
  Stacks,
  Places,
  Events,
  Sampler,
  JobRow,
};

// One for each stage, as a static object.
struct ForkHandlers {
  ForkHandlers(ForkStage stage, void (*before)(), void (*after)(bool in_child));
};

}  // namespace dm
