// A simulated CUDA driver and runtime, for the tests: the devices, and what every call goes
// through.
//
// It is preloaded beneath torch's real CUDA build. Kernels do nothing, so only copies and memsets
// move data. Behaviour and error codes follow NVIDIA's runtime and driver API references. Where a
// GPU would let a mistake pass, or corrupt data in silence, this notes a fault, which fails the
// test.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace sim {

using u64 = std::uint64_t;
constexpr u64 MiB = 1 << 20, GRANULE = 2 * MiB;

inline u64 round_up(u64 n, u64 unit) { return (n + unit - 1) / unit * unit; }
inline u64 number(const void* pointer) { return reinterpret_cast<u64>(pointer); }
inline char* pointer(u64 address) { return reinterpret_cast<char*>(address); }

struct Device {
  const char* name;
  int major, minor, processors;
  u64 capacity, used = 0;
  bool chosen = true, has_context = false;
};

constexpr int DEVICES = 2;
inline Device devices[DEVICES] = {{"Simulated H100", 9, 0, 132, 2048 * MiB},
                                  {"Simulated T4", 7, 5, 40, 1024 * MiB}};

// One lock guards everything. Containers are leaked, since torch calls in from its destructors.
inline std::mutex& mutex = *new std::mutex;
inline auto& faults = *new std::vector<std::string>;
inline auto& planned_errors = *new std::map<std::string, std::pair<int, int>>;  // code, times
inline bool strict = true;  // off for timing, where the checks would be most of a call
inline pid_t started_in = 0;
inline bool forked = false;  // after the start, which leaves the child unable to use a device
inline u64 calls_after_fork = 0;

inline thread_local int current_device = 0;
inline thread_local bool thread_has_context = false;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local const char* current_call = "";

struct Failure {
  int code;  // the runtime and the driver agree on the numbers of all that are used here
};

inline void require(bool condition, int code = cudaErrorInvalidValue) {
  if (!condition) throw Failure{code};
}

inline void fault(const std::string& what) { faults.push_back(current_call + (": " + what)); }

[[noreturn]] inline void fault(const std::string& what, int code) {
  fault(what);
  throw Failure{code};
}

inline Device& device_at(int index) {
  require(0 <= index && index < DEVICES, cudaErrorInvalidDevice);
  return devices[index];
}

// The runtime makes a device's primary context in the first call that needs one.
inline void need_context(int index = current_device) {
  Device& device = device_at(index);
  thread_has_context = true;
  if (!std::exchange(device.has_context, true) && !device.chosen)
    fault("makes a context on device " + std::to_string(index) + ", which the test never chose");
}

void start();

// Runs the body of an API call, and gives its error code.
template <typename Body>
int call(const char* name, Body&& body) {
  std::lock_guard<std::mutex> held(mutex);
  current_call = name;
  try {
    calls_after_fork += forked;
    require(!forked, cudaErrorInitializationError);
    if (!started_in) start();
    if (auto plan = planned_errors.empty() ? planned_errors.end() : planned_errors.find(name);
        plan != planned_errors.end() && plan->second.second-- > 0)
      return plan->second.first;
    body();
    return 0;
  } catch (const Failure& failure) {
    return failure.code;
  }
}

inline cudaError_t remember(int code) {
  if (code) last_error = cudaError_t(code);
  return cudaError_t(code);
}

}  // namespace sim

#define RUNTIME(...) return sim::remember(sim::call(__func__, [&] { __VA_ARGS__; }))
#define DRIVER(...) return CUresult(sim::call(__func__, [&] { __VA_ARGS__; }))
