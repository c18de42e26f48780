// The calls that describe devices, and those with which the tests steer the simulation.
#include <dlfcn.h>
#include <pthread.h>

#include <fstream>

#include "streams.hpp"

using namespace sim;

namespace {

// After a fork, a write by the parent moves a private page, and the device keeps the old one.
void check_pins_before_fork() {
  std::ifstream smaps("/proc/self/smaps");
  Range mapped;
  for (std::string line; !pins.empty() && std::getline(smaps, line);) {
    Range read;
    if (std::sscanf(line.c_str(), "%lx-%lx ", &read.from, &read.to) == 2) mapped = read;
    if (!line.starts_with("VmFlags") || line.find(" sh") != line.npos ||
        line.find(" dc") != line.npos)
      continue;
    for (auto [address, pin] : pins)
      if (mapped.overlaps({address, address + pin.size}))
        faults.push_back("fork: a pinned range is a private mapping");
  }
}

// A child process of a test has no fixture to collect its faults.
__attribute__((destructor)) void report_faults() {
  if (faults.empty() || forked) return;
  for (const std::string& text : faults) std::fprintf(stderr, "simulated CUDA: %s\n", text.c_str());
  _exit(70);
}

int attribute(int name, const Device& device) {
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor:
      return device.major;
    case cudaDevAttrComputeCapabilityMinor:
      return device.minor;
    case cudaDevAttrMultiProcessorCount:
      return device.processors;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxGridDimX:
      return INT32_MAX;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 << 10;
    case cudaDevAttrMemoryPoolsSupported:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return has_rdma;
    default:
      return 0;
  }
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

void sim::start() {
  started_in = getpid();
  file = memfd_create("simulated-cuda", MFD_CLOEXEC);
  require(ftruncate(file, SPACE) == 0, cudaErrorInitializationError);
  file_bytes =
      static_cast<char*>(mmap(nullptr, SPACE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  void* space = mmap(nullptr, SPACE + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(file_bytes != MAP_FAILED && space != MAP_FAILED, cudaErrorInitializationError);
  first_address = round_up(number(space), GRANULE);
  pthread_atfork([] { mutex.lock(), check_pins_before_fork(); }, [] { mutex.unlock(); },
                 [] { forked = true, mutex.unlock(); });
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { RUNTIME(*count = DEVICES); }
cudaError_t cudaGetDevice(int* device) {
  if (started_in && !forked) return *device = current_device, cudaSuccess;
  RUNTIME(*device = current_device);
}
cudaError_t cudaSetDevice(int device) { RUNTIME(need_context(device), current_device = device); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { RUNTIME(*can = are_peers); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { RUNTIME(require(are_peers)); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  RUNTIME(*value = attribute(name, device_at(device)));
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int index) {
  RUNTIME({
    const Device& device = device_at(index);
    *card = {};
    std::strcpy(card->name, device.name);
    card->major = device.major, card->minor = device.minor, card->pciBusID = index;
    card->totalGlobalMem = device.capacity, card->multiProcessorCount = device.processors;
    card->warpSize = 32, card->maxThreadsPerBlock = card->maxThreadsPerMultiProcessor = 1024;
    card->sharedMemPerBlock = card->sharedMemPerBlockOptin = 48 << 10;
    card->regsPerBlock = card->regsPerMultiprocessor = 1 << 16;
    card->unifiedAddressing = 1, card->maxBlocksPerMultiProcessor = 16;
    for (int axis = 0; axis < 3; ++axis) {
      card->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
      card->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
    }
  });
}
// torch looks up more calls than it makes, and fails if one is missing.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *found = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());
  if (!*found) *found = dlsym(RTLD_DEFAULT, name);
  if (!*found) *found = reinterpret_cast<void*>(unsupported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { DRIVER(); }
CUresult cuDeviceGetCount(int* count) { DRIVER(*count = DEVICES); }
CUresult cuDeviceGet(CUdevice* device, int index) { DRIVER(device_at(index), *device = index); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  DRIVER(*value = attribute(name, device_at(device)));
}
CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = code == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "simulated error";
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  DRIVER(*flags = 0, *active = device_at(device).has_context);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  DRIVER(bool bound = thread_has_context; need_context(device), thread_has_context = bound;
         *context = CUcontext(&devices[device]));
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  DRIVER(*context = thread_has_context ? CUcontext(&devices[current_device]) : nullptr);
}
CUresult cuCtxSetCurrent(CUcontext context) {
  DRIVER(thread_has_context = context;
         current_device = context ? reinterpret_cast<Device*>(context) - devices : 0);
}

// NVML starts no driver. torch counts devices with it, and lists their processes in its errors.
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = DEVICES, 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { return *device = devices, 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return *count = 0, 0; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = CUDART_VERSION, 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 3; }  // NVML_ERROR_NOT_SUPPORTED
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 3; }

// The tests' controls. None starts the driver.

int simulated_started() { return started_in != 0; }
u64 simulated_calls_after_fork() { return calls_after_fork; }
void simulated_set_strict(int on) { strict = on; }
void simulated_set_peers(int on) { are_peers = on; }
void simulated_set_rdma(int on) { has_rdma = on; }
int simulated_is_for_rdma(u64 address) { return around(mappings, address)->second.pages->for_rdma; }
void simulated_set_capacity(int device, u64 bytes) { devices[device].capacity = bytes; }
u64 simulated_used(int device) { return devices[device].used; }

// A device that is not chosen counts as having no context, whatever earlier tests did on it.
void simulated_choose(int device, int chosen) {
  std::lock_guard<std::mutex> held(mutex);
  devices[device].chosen = chosen;
  devices[device].has_context &= chosen != 0;
}

void simulated_plan_error(const char* call, int code, int times) {
  std::lock_guard<std::mutex> held(mutex);
  planned_errors[call] = {code, times};
  if (!times) planned_errors.erase(call);
}

u64 simulated_registered_bytes() {
  std::lock_guard<std::mutex> held(mutex);
  u64 total = 0;
  for (auto [address, pin] : pins) total += pin.registered ? pin.size : 0;
  return total;
}

// The oldest fault, which is then forgotten; or null.
const char* simulated_take_fault() {
  static std::string text;
  std::lock_guard<std::mutex> held(mutex);
  if (faults.empty()) return nullptr;
  text = faults.front();
  faults.erase(faults.begin());
  return text.c_str();
}
}
