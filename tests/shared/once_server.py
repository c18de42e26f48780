"""A server that gets a data set by `shared_once`, and then evaluates the lines of its input."""

import os
import sys
import time

import memory


def build():
    print("building", flush=True)
    order = input()
    if order == "fork" and not os.fork():
        time.sleep(60)
        os._exit(0)
    if order == "fork":
        print("forked", flush=True)
        input()
    if order == "fail":
        raise RuntimeError("no data")
    return {"rows": memory.SharedList([os.getpid(), "b"])}


memory.init()
memory.alloc("shared", 0)
if sys.argv[2:]:
    memory.shared_once(f"warm-up {os.getpid()}", memory.SharedList)  # imports, while it may
    import ctypes

    os.setuid(int(sys.argv[2]))
    ctypes.CDLL(None).prctl(4, 1)  # dumpable again, like a process that began as that user
print("asking", flush=True)
result = memory.shared_once(sys.argv[1], build)
print(result["rows"][0], flush=True)
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
