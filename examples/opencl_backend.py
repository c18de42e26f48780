"""A back end for OpenCL, and a kernel that runs on a Buffer. It needs pyopencl and a driver.

With no GPU, PoCL serves: `apt-get install pocl-opencl-icd`.
"""

import functools
import weakref

import numpy
import pyopencl as cl

import device_contexts
import memory
import memory.testing


class OpenCLEvent(memory.Event):
    def __init__(self, native: cl.Event, place: memory.Place) -> None:
        self.native, self.place = native, place

    def query(self) -> bool:
        status = self.native.command_execution_status
        if status < 0:
            raise memory.BackendError(f"OpenCL work failed with error {status}")
        return status == cl.command_execution_status.COMPLETE

    def synchronize(self) -> None:
        self.native.wait()


class OpenCLStream(memory.Stream):
    def __init__(self, backend: "OpenCLBackend", index: int) -> None:
        self.backend, self.place = backend, memory.Place(backend.kind, index)
        self.native = cl.CommandQueue(backend.context(index))
        self._host_copies: list[cl.Event] = []

    def keep(self, copy: cl.Event) -> None:
        """pyopencl waits for a copy with the host when its event is dropped."""
        self._host_copies = [e for e in self._host_copies if e.command_execution_status > 0]
        self._host_copies.append(copy)

    def record_event(self) -> OpenCLEvent:
        marker = cl.enqueue_marker(self.native)
        self.native.flush()  # or the work might never start
        return OpenCLEvent(marker, self.place)

    def wait_event(self, event: memory.Event) -> None:
        if isinstance(event, OpenCLEvent) and event.place == self.place:  # so in one context
            cl.enqueue_barrier(self.native, wait_for=[event.native])
        else:
            event.synchronize()


class OpenCLBackend(memory.Backend):
    kind = "opencl"

    def __init__(self) -> None:
        self._contexts: dict[int, cl.Context] = {}
        self._streams: weakref.WeakSet[OpenCLStream] = weakref.WeakSet()

    @functools.cached_property
    def _devices(self) -> list[cl.Device]:
        try:
            return [device for platform in cl.get_platforms() for device in platform.get_devices()]
        except cl.Error:  # no driver is installed
            return []

    def context(self, index: int) -> cl.Context:
        if index not in self._contexts:
            self._contexts.setdefault(index, cl.Context([self._devices[index]]))
        return self._contexts[index]

    def device_count(self) -> int:
        return len(self._devices)

    def info(self, index: int) -> memory.DeviceInfo:
        device = self._devices[index]
        return memory.DeviceInfo(
            place=memory.Place(self.kind, index),
            vendor=device.vendor,
            name=device.name,
            architecture=device.opencl_c_version,
            compute_units=device.max_compute_units,
            total_memory=device.global_mem_size,
        )

    def allocate(self, index: int, nbytes: int) -> cl.Buffer:
        if nbytes > self._devices[index].max_mem_alloc_size:
            raise MemoryError(f"OpenCL has no buffer of {nbytes} bytes on this device")
        try:
            return cl.Buffer(self.context(index), cl.mem_flags.READ_WRITE, nbytes)
        except cl.MemoryError as error:
            raise MemoryError(str(error)) from error

    def free(self, index: int, handle: cl.Buffer, nbytes: int) -> None:
        handle.release()

    def copy(self, dst: memory.Span, src: memory.Span, stream: memory.Stream) -> None:
        assert isinstance(stream, OpenCLStream)
        queue = stream.native
        if src.place.is_host:
            stream.keep(
                cl.enqueue_copy(
                    queue, dst.handle, src.memory(), dst_offset=dst.offset, is_blocking=False
                )
            )
        elif dst.place.is_host:
            stream.keep(
                cl.enqueue_copy(
                    queue, dst.memory(), src.handle, src_offset=src.offset, is_blocking=False
                )
            )
        else:
            cl.enqueue_copy(
                queue,
                dst.handle,
                src.handle,
                byte_count=src.nbytes,
                dst_offset=dst.offset,
                src_offset=src.offset,
            )
        queue.flush()

    def new_stream(self, index: int, priority: int) -> OpenCLStream:
        stream = OpenCLStream(self, index)
        self._streams.add(stream)
        return stream

    def synchronize(self, index: int) -> None:
        for stream in list(self._streams):
            if stream.place.index == index:
                stream.native.finish()


SCALE = """
__kernel void scale(__global float* segment, ulong first, float factor) {
    segment[first + get_global_id(0)] *= factor;
}
"""


def scale(buffer: memory.Buffer, factor: float) -> None:
    """Queues the kernel on the current stream. A block is a part of one of the driver's buffers."""
    span = buffer.span()
    queue = device_contexts.get(span.place).current_stream().native
    kernel = cl.Kernel(cl.Program(queue.context, SCALE).build(), "scale")
    first = numpy.uint64(span.offset // 4)
    kernel(queue, (span.nbytes // 4,), None, span.handle, first, numpy.float32(factor))


if __name__ == "__main__":
    memory.register_backend(OpenCLBackend)
    memory.init()
    memory.testing.check_backend("opencl")
    ctx, values = device_contexts.get("opencl"), numpy.arange(4, dtype=numpy.float32)
    earlier, buffer = ctx.buffer(1000), ctx.buffer(values.nbytes)
    memory.copy(buffer, values, stream=ctx.new_stream())
    scale(buffer, 2.5)
    memory.copy(values, buffer)
    print(
        f"{ctx.place} passes all {len(memory.testing.CHECKS)} checks, and gives {values.tolist()}"
    )
