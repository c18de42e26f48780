"""A framework fills the method table with its own allocator, and gets Buffers and contexts."""

import collections

import torch

import device_contexts
import memory


class FreeLists:
    """The framework's allocator: it keeps freed tensors by their size."""

    def __init__(self) -> None:
        self.spare: dict[tuple[memory.Place, int], list[torch.Tensor]] = collections.defaultdict(
            list
        )
        self.used: collections.Counter[memory.Place] = collections.Counter()

    def alloc(self, place: memory.PlaceLike, nbytes: int, **_: object) -> memory.Allocation:
        where = memory.current_place(place)
        spare, device = self.spare[where, nbytes], "cpu" if where.is_host else str(where)
        tensor = spare.pop() if spare else torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.used[where] += nbytes

        def take_back() -> None:  # once no handle, tensor or stream uses it
            self.used[where] -= nbytes
            spare.append(tensor)

        return memory.Allocation.wrap(tensor, on_free=take_back)

    def stat_current(self, stat: str, place: memory.PlaceLike) -> int:
        if stat != "allocated":
            raise memory.UnsupportedError(f"this allocator keeps no {stat!r}")
        return self.used[memory.current_place(place)]


if __name__ == "__main__":
    # Copies and contexts have defaults, and `counter` and `headroom` follow from `stat_current`.
    own = FreeLists()
    table = memory.MemoryMethods(alloc=own.alloc, stat_current=own.stat_current)
    memory.MemoryUtils.instance().init(table)

    ctx = device_contexts.get()
    allocated = memory.counter("allocated", ctx.place)
    workspace = ctx.buffer()
    workspace.alloc(4, torch.int32).fill_(7)
    workspace.resize(1024)  # which moves it, with its contents
    result = ctx.empty(4, torch.int32)
    memory.copy(result, workspace, 16)
    print(result.tolist(), allocated.current)
    del workspace, result
    ctx.synchronize()
    print(allocated.current)
