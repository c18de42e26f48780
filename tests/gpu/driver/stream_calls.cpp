// The calls for streams, events, graphs and kernels.
#include "streams.hpp"

using namespace sim;

namespace {

Event& event_of(cudaEvent_t handle) {
  require(handle, cudaErrorInvalidResourceHandle);
  return *reinterpret_cast<Event*>(handle);
}

// One that the host may ask about.
Event& plain_event(cudaEvent_t handle) {
  Event& event = event_of(handle);
  if (event.capture && captures.count(event.capture)) ruin(*event.capture, cudaErrorCapturedEvent);
  if (event.capture) fault("asks about an event of a past capture", cudaErrorInvalidValue);
  refuse_in_capture();
  return event;
}

void record(Event& event, Stream& stream) {
  if (event.device != stream.device)
    fault("the event and the stream are of two devices", cudaErrorInvalidResourceHandle);
  u64 count = stream.capture ? stream.capture->jobs.size() : stream.queued;
  event = {event.device, &stream, count, stream.clock, stream.capture};
}

void wait_event(Stream& stream, Event& event) {
  if (!event.stream) return;
  Graph* graph = captures.count(event.capture) ? event.capture : nullptr;
  if (stream.capture && stream.capture != graph)
    ruin(*stream.capture, cudaErrorStreamCaptureIsolation);
  if (event.capture && !graph) fault("waits for an event of a past capture", cudaErrorInvalidValue);
  if (!graph) return order_behind(stream, *event.stream, event.count, event.clock);
  if (&stream == &default_streams[stream.device]) ruin(*graph, cudaErrorStreamCaptureImplicit);
  stream.capture = graph;
  auto tip = graph->unjoined.find(event.stream);
  if (tip != graph->unjoined.end() && tip->second <= event.count) graph->unjoined.erase(tip);
  graph->unjoined[&stream] = graph->jobs.size();
}

void begin_capture(Stream& stream, cudaStreamCaptureMode mode) {
  static u64 made = 0;
  require(&stream != &default_streams[stream.device], cudaErrorStreamCaptureUnsupported);
  require(!stream.capture, cudaErrorIllegalState);
  captures.insert(stream.capture = new Graph{mode, std::this_thread::get_id(), &stream, ++made});
}

Graph* end_capture(Stream& stream) {
  Graph* graph = stream.capture;
  require(graph, cudaErrorIllegalState);
  require(graph->origin == &stream, cudaErrorStreamCaptureUnmatched);
  captures.erase(graph);
  for (Stream* each : streams)
    if (each->capture == graph) each->capture = nullptr;
  require(!graph->invalidated, cudaErrorStreamCaptureInvalidated);
  graph->unjoined.erase(&stream);
  if (!graph->unjoined.empty()) fault("a stream has not joined", cudaErrorStreamCaptureUnjoined);
  return graph;
}

cudaStreamCaptureStatus status_of(const Stream& stream) {
  if (!stream.capture) return cudaStreamCaptureStatusNone;
  return stream.capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
}

cudaError_t launch(cudaStream_t handle) {
  RUNTIME(Stream& stream = stream_of(handle);
          require(stream.device == current_device, cudaErrorInvalidResourceHandle);
          enqueue(stream, {}));
}

// "Not ready" is an answer, which does not become the thread's last error.
template <typename Ask>
cudaError_t answer(const char* name, Ask&& ask) {
  bool ready = true;
  cudaError_t error = remember(call(name, [&] { ready = ask(); }));
  return error || ready ? error : cudaErrorNotReady;
}

thread_local cudaStream_t configured_stream;

}  // namespace

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  RUNTIME(*stream = cudaStream_t(new_stream(priority, !(flags & cudaStreamNonBlocking))));
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { RUNTIME(stream_of(stream).destroyed = true); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  RUNTIME(*priority = stream_of(stream).priority);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  RUNTIME(need_context(), *least = 0, *greatest = -5);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  RUNTIME(refuse_in_capture(), wait(stream_of(stream)));
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return answer(__func__, [&] {
    Stream& stream = stream_of(handle);
    if (stream.capture) ruin(*stream.capture);
    return refuse_in_capture(), query(stream, stream.queued, stream.clock);
  });
}
cudaError_t cudaDeviceSynchronize() {
  RUNTIME(need_context();
          for (Graph* graph : captures) if (graph->origin->device == current_device) ruin(*graph);
          wait_for_device(current_device));
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  RUNTIME(wait_event(stream_of(stream), event_of(event)));
}
CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  DRIVER(require(around(pins, address));
         enqueue(stream_of(stream), {.kind = Job::WaitValue, .value = value, .argument = address}));
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  RUNTIME(enqueue(stream_of(stream),
                  {.kind = Job::Callback, .argument = number(argument), .callback = function}));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  RUNTIME(need_context(), *event = cudaEvent_t(new Event{current_device}));
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { RUNTIME(delete &event_of(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RUNTIME(record(event_of(event), stream_of(stream)));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return answer(__func__, [&] {
    Event& event = plain_event(handle);
    return !event.stream || query(*event.stream, event.count, event.clock);
  });
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  RUNTIME(Event& event = plain_event(handle);
          if (event.stream) wait(*event.stream, event.count, event.clock));
}
// An event of another process counts as done, so a test that shares memory synchronizes first.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  RUNTIME(event_of(event), *handle = {});
}
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) {
  return cudaEventCreate(event);
}

// It needs a context, although its reference does not say so.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  if (!strict) return std::swap(*mode, capture_mode), cudaSuccess;
  RUNTIME(need_context(), std::swap(*mode, capture_mode));
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  DRIVER(require(thread_has_context, cudaErrorDeviceUninitialized),
         std::swap(*reinterpret_cast<cudaStreamCaptureMode*>(mode), capture_mode));
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  RUNTIME(begin_capture(stream_of(stream), mode));
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  RUNTIME(*graph = nullptr, *graph = cudaGraph_t(end_capture(stream_of(stream))));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  RUNTIME(*status = status_of(stream_of(stream)));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  RUNTIME({
    Stream& stream = stream_of(handle);
    *status = status_of(stream);
    if (id && stream.capture) *id = stream.capture->id;
    if (graph) *graph = cudaGraph_t(stream.capture);
    if (nodes) *nodes = nullptr;
    if (edges) *edges = nullptr;
    if (count) *count = 0;
  });
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  RUNTIME(*count = reinterpret_cast<Graph*>(graph)->jobs.size());
}
// A graph is never freed, and so can serve as its own executable form.
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
  RUNTIME(*made = cudaGraphExec_t(graph));
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(made, graph, flags);
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  RUNTIME(for (const Job& job : reinterpret_cast<Graph*>(graph)->jobs)
              enqueue(stream_of(stream), job));
}

// What the code that nvcc generates calls for `kernel<<<...>>>()`.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return configured_stream = stream, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return *stream = configured_stream, cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void*, void**) {
  return launch(configuration->stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  RUNTIME(*attributes = {}, attributes->maxThreadsPerBlock = 1024,
          attributes->ptxVersion = attributes->binaryVersion = 75);
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}
}
