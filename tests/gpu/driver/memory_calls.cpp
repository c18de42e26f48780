// The calls that allocate, pin, map, share and copy.
#include "streams.hpp"

using namespace sim;

namespace {

auto& reservations = *new std::map<u64, u64>;  // address -> size
auto& handles = *new std::map<u64, std::shared_ptr<Pages>>;

Range range_of(const void* data, u64 size) { return {number(data), number(data) + size}; }

void* allocate(u64 size, Origin origin) {
  need_context();
  return size ? pointer(map_new(new_pages(current_device, size), origin)) : nullptr;
}

void free_device_memory(void* data) {
  need_context();
  if (!data) return;
  auto found = mappings.find(number(data));
  require(found != mappings.end() && found->second.origin != Origin::Virtual);
  wait_for_device(found->second.pages->device);
  mappings.erase(number(data));
}

void pin(void* data, u64 size, bool registered) {
  need_context(), refuse_in_capture(), require(data && size);
  for (auto [address, other] : pins)
    if (range_of(data, size).overlaps({address, address + other.size}))
      fault("pins a range twice", cudaErrorHostMemoryAlreadyRegistered);
  pins[number(data)] = {size, registered};
}

u64 unpin(void* data, bool registered) {
  need_context(), refuse_in_capture();
  auto found = pins.find(number(data));
  if (found == pins.end() || found->second.registered != registered)
    fault("unpins what is not pinned", cudaErrorHostMemoryNotRegistered);
  u64 size = found->second.size;
  if (registered && is_in_use(range_of(data, size))) fault("unpins memory under queued work");
  for (int device = 0; device < DEVICES; ++device) wait_for_device(device);
  pins.erase(number(data));
  return size;
}

// Pageable memory is staged on its way to a device, and on its way back the call waits.
void copy(void* dst, const void* src, u64 size, Stream& stream) {
  if (!size) return;
  auto pageable = [](const void* data) {
    return !is_device_address(number(data)) && !around(pins, number(data));
  };
  for (const void* end : {static_cast<const void*>(dst), src})
    if (auto* found = around(pins, number(end)))
      require(number(end) + size <= found->first + found->second.size);
  Job job{.kind = Job::Copy, .written = range_of(dst, size), .read = range_of(src, size)};
  if (job.written.overlaps(job.read)) fault("its ends overlap, which is undefined");
  if (pageable(src) && !stream.capture)
    job.read = {}, job.staged = std::make_shared<std::string>(static_cast<const char*>(src), size);
  enqueue(stream, std::move(job));
  if (pageable(dst) && !stream.capture) wait(stream);
}

// Between two devices, only cudaMemcpyPeerAsync reaches virtual memory that one of them lacks.
void check_reach(const void* dst, const void* src) {
  auto is_private = [](const Mapping& each) {
    return each.origin == Origin::Virtual && !each.peers_have_access;
  };
  auto *to = around(mappings, number(dst)), *from = around(mappings, number(src));
  if (to && from && to->second.pages->device != from->second.pages->device &&
      (is_private(to->second) || is_private(from->second)))
    fault("copies virtual memory between devices", cudaErrorInvalidValue);
}

void fill(void* data, int value, u64 size, Stream& stream) {
  if (size)
    enqueue(stream, {.kind = Job::Fill, .written = range_of(data, size), .value = u64(value)});
}

struct IpcHandle {
  int process, file, device;
  u64 offset, size;
};

void* open_ipc(const IpcHandle& shared) {
  need_context();
  require(shared.process != getpid(), cudaErrorDeviceUninitialized);
  std::string path =
      "/proc/" + std::to_string(shared.process) + "/fd/" + std::to_string(shared.file);
  int theirs = open(path.c_str(), O_RDWR);
  void* bytes =
      mmap(nullptr, shared.size, PROT_READ | PROT_WRITE, MAP_SHARED, theirs, shared.offset);
  close(theirs);
  require(bytes != MAP_FAILED, cudaErrorMapBufferObjectFailed);
  auto* pages = new Pages{shared.device, shared.size, 0, static_cast<char*>(bytes), true};
  return pointer(map_new(std::shared_ptr<Pages>(pages), Origin::Ipc));
}

// The driver makes no context by itself.
void require_context() {
  require(devices[current_device].has_context && thread_has_context, CUDA_ERROR_INVALID_CONTEXT);
}

// The mappings that make up a range, which must be whole ones.
std::vector<u64> whole_mappings(u64 address, u64 size) {
  std::vector<u64> found;
  for (u64 at = address; at != address + size; at += mappings[at].size) {
    require(at < address + size && mappings.count(at) && mappings[at].origin == Origin::Virtual);
    found.push_back(at);
  }
  return found;
}

bool has_mapping_in(u64 address, u64 size) {
  auto next = mappings.lower_bound(address);
  return around(mappings, address) || (next != mappings.end() && next->first < address + size);
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** data, size_t size) {
  RUNTIME(refuse_in_capture(), *data = allocate(size, Origin::Malloc));
}
cudaError_t cudaFree(void* data) { RUNTIME(refuse_in_capture(), free_device_memory(data)); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  RUNTIME(need_context(); Device& device = devices[current_device];
          *total = device.capacity, *free = *total - std::min(*total, device.used));
}

// Enough of the stream-ordered allocator for torch's cudaMallocAsync back end. It caches nothing.
cudaError_t cudaMallocAsync(void** data, size_t size, cudaStream_t) {
  RUNTIME(*data = allocate(size, Origin::StreamOrdered));
}
cudaError_t cudaFreeAsync(void* data, cudaStream_t) { RUNTIME(free_device_memory(data)); }
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  RUNTIME(*pool = cudaMemPool_t(&device_at(device)));
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr, void* bytes) {
  RUNTIME(*static_cast<u64*>(bytes) = reinterpret_cast<Device*>(pool)->used);
}

cudaError_t cudaHostRegister(void* data, size_t size, unsigned) { RUNTIME(pin(data, size, true)); }
cudaError_t cudaHostUnregister(void* data) { RUNTIME(unpin(data, true)); }
cudaError_t cudaHostAlloc(void** data, size_t size, unsigned) {
  RUNTIME(*data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
          require(*data != MAP_FAILED, cudaErrorMemoryAllocation), pin(*data, size, false));
}
cudaError_t cudaFreeHost(void* data) { RUNTIME(munmap(data, unpin(data, false))); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* data) {
  RUNTIME({
    need_context();
    *found = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
    void* same = const_cast<void*>(data);
    if (auto* mapping = around(mappings, number(data)))
      *found = {cudaMemoryTypeDevice, mapping->second.pages->device, same};
    if (around(pins, number(data))) *found = {cudaMemoryTypeHost, current_device, same, same};
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  RUNTIME(check_reach(dst, src), copy(dst, src, size, stream_of(stream)));
}
cudaError_t cudaMemcpyPeerAsync(void* dst, int, const void* src, int, size_t size,
                                cudaStream_t stream) {
  RUNTIME(copy(dst, src, size, stream_of(stream)));
}
cudaError_t cudaMemcpy(void* dst, const void* src, size_t size, cudaMemcpyKind) {
  RUNTIME(refuse_in_capture(), copy(dst, src, size, stream_of(nullptr)), wait(stream_of(nullptr)));
}
cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t stream) {
  RUNTIME(fill(data, value, size, stream_of(stream)));
}
CUresult cuMemsetD8Async(CUdeviceptr data, unsigned char value, size_t size, CUstream stream) {
  DRIVER(require_context(), fill(pointer(data), value, size, stream_of(stream)));
}

// As on a GPU, a pointer inside an allocation gives the handle of all of it.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  RUNTIME({
    auto* found = around(mappings, number(data));
    require(found && found->second.origin == Origin::Malloc);
    const Pages& pages = *found->second.pages;
    *handle = {};
    new (handle) IpcHandle{getpid(), file, pages.device, pages.offset, pages.size};
  });
}
cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned) {
  RUNTIME(*data = open_ipc(*reinterpret_cast<IpcHandle*>(&handle)));
}
cudaError_t cudaIpcCloseMemHandle(void* data) { RUNTIME(free_device_memory(data)); }

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  DRIVER(*size = GRANULE);
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  DRIVER(require(size && size % GRANULE == 0), reservations[*address = new_addresses(size)] = size);
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  DRIVER({
    require(reservations.count(address) && reservations[address] == size);
    if (has_mapping_in(address, size)) fault("frees mapped addresses", cudaErrorInvalidValue);
    reservations.erase(address);
  });
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* kind, unsigned long long) {
  DRIVER({
    require_context();
    require(size && size % GRANULE == 0 && kind->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
            kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    require(has_rdma || !kind->allocFlags.gpuDirectRDMACapable);
    auto pages = new_pages(kind->location.id, size);
    pages->for_rdma = kind->allocFlags.gpuDirectRDMACapable;
    handles[*handle = pages->offset + 1] = pages;
  });
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  DRIVER(require(handles.erase(handle)));
}
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  DRIVER({
    auto reserved = reservations.upper_bound(address);
    require(reserved != reservations.begin() && handles.count(handle));
    --reserved;
    require(address + size <= reserved->first + reserved->second && address % GRANULE == 0 &&
            !offset && size == handles[handle]->size && !has_mapping_in(address, size));
    mappings[address] = {size, handles[handle], Origin::Virtual, false};
  });
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  DRIVER({
    for (u64 at : whole_mappings(address, size))
      for (const CUmemAccessDesc* each = access; each < access + count; ++each) {
        Mapping& mapping = mappings[at];
        bool is_own = each->location.id == mapping.pages->device;
        require(is_own || are_peers, cudaErrorInvalidDevice);
        (is_own ? mapping.accessible : mapping.peers_have_access) |=
            each->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
      }
  });
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  DRIVER({
    refuse_in_capture();
    if (is_in_use({address, address + size})) fault("unmaps memory under queued work");
    for (u64 at : whole_mappings(address, size)) mappings.erase(at);
  });
}
CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  DRIVER(auto* found = around(mappings, address); require(found, CUDA_ERROR_NOT_FOUND);
         if (base)* base = found->first; if (size)* size = found->second.size);
}
}
