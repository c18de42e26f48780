"""An asynchronous back end from outside, whose streams are threads. Tests break it in many ways."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import memory


class Event(memory.Event):
    def __init__(self, future):
        self.future = future

    def query(self):
        return self.future.done()

    def synchronize(self):
        self.future.result()


class Stream(memory.Stream):
    event_type = Event

    def __init__(self, backend, index):
        self.backend, self.place = backend, memory.Place(backend.kind, index)
        self.queue = ThreadPoolExecutor(1).submit

    def record_event(self):
        return self.event_type(self.queue(int))

    def wait_event(self, event):
        self.queue(event.future.result)  # which another back end's event lacks


class Threaded(memory.Backend):
    kind = "threaded"
    stream_type = Stream
    capacity = 96 << 20

    def __init__(self):
        self.blocks, self.streams, self.lock = {}, [], threading.Lock()

    def device_count(self):
        return 1

    def info(self, index):
        place = memory.Place(self.kind, index)
        return memory.DeviceInfo(place=place, vendor="acme", name="Threads", architecture="t1")

    def allocate(self, index, nbytes):
        if nbytes > self.capacity:
            raise MemoryError(nbytes)
        handle = object()
        self.blocks[handle] = bytearray(nbytes)
        return handle

    def free(self, index, handle, nbytes):
        del self.blocks[handle]

    def bytes_of(self, span):
        if span.place.is_host:
            return span.memory()
        return memoryview(self.blocks[span.handle])[span.offset : span.offset + span.nbytes]

    def move(self, dst, src):
        time.sleep(0.002)
        self.bytes_of(dst)[:] = self.bytes_of(src)

    def copy(self, dst, src, stream):
        stream.queue(self.move, dst, src)

    def new_stream(self, index, priority):
        self.streams.append(stream := self.stream_type(self, index))
        return stream

    def synchronize(self, index):
        for stream in self.streams:
            stream.queue(int).result()
