"""A small inference server with continuous batching, and no vendor in its code.

All requests share one sparse arena, which has addresses for many full contexts and pages for the
tokens that are there. A request is admitted while `headroom` allows. When the tenant's budget runs
out, the newest is preempted and later resumed. Halfway, the engine sleeps and a trainer has a turn.

By default it serves a small random GPT-2. With --model it serves a real one, and checks its tokens
against transformers.
"""

import argparse
import sys
from collections import deque
from dataclasses import dataclass

import torch
from gpt2 import GPT2

import device_contexts
import memory

PROMPTS = (
    "The first rule of memory management is",
    "Once upon a time",
    "A page is",
    "In the morning, before anyone else had come in, the engineer looked at the logs and",
    "Hello",
    "The weather in the mountains",
    "Every program has",
    "When the container ran out of memory,",
)


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    end: int  # how many it will have when it is done
    slot: int = -1  # its part of the arena, while it runs
    cached: int = 0  # the tokens whose keys and values are there


class Server:
    def __init__(self, ctx: device_contexts.DeviceContext, model: GPT2, slots: int) -> None:
        self.ctx, self.model = ctx, model
        self.page = ctx.buffer(sparse=True).page_size
        self.slot_bytes = self.whole_pages(model.positions)
        with memory.tag("engine"):
            memory.move(model, ctx.place, tag="weights")
            self.arena = ctx.buffer(slots * self.slot_bytes, sparse=True, tag="tenant")
        self.free_slots = list(range(slots))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = self.most_at_once = 0

    def whole_pages(self, tokens: int) -> int:
        return -(-tokens * self.model.token_bytes // self.page) * self.page

    def step(self) -> None:
        """One more token for each running request."""
        self.make_room()
        self.admit()
        self.most_at_once = max(self.most_at_once, len(self.running))
        new_tokens = [each.tokens[each.cached :] for each in self.running]
        with self.ctx:
            chosen = self.model.next_tokens(new_tokens, [self.cache(each) for each in self.running])
        for request, token in zip(self.running.copy(), chosen, strict=True):
            request.cached = len(request.tokens)
            request.tokens.append(token)
            if len(request.tokens) == request.end:
                self.release(request)

    def make_room(self) -> None:
        """The oldest requests come first. One that is preempted computes its cache again later."""
        for request in self.running.copy():
            while request in self.running and not self.commit(request):
                self.release(newest := self.running[-1])
                self.waiting.appendleft(newest)
                self.preemptions += 1

    def admit(self) -> None:
        with memory.tag("tenant"):
            room = memory.headroom(self.ctx.place)
        while self.waiting and self.free_slots:
            needed = self.whole_pages(len(self.waiting[0].tokens))
            # A page stays free for each running request, or the new one would soon be preempted.
            if needed + len(self.running) * self.page > room:
                break
            request = self.waiting.popleft()
            request.slot = self.free_slots.pop()
            self.arena.commit(request.slot * self.slot_bytes, needed)
            self.running.append(request)
            room -= needed
        if not self.running:
            sys.exit(f"a request does not fit alone in {memory.format_size(room)}")

    def commit(self, request: Request) -> bool:
        """Pages that are there already cost nothing, and a refusal takes microseconds."""
        nbytes = self.whole_pages(len(request.tokens))
        try:
            self.arena.commit(request.slot * self.slot_bytes, nbytes, reclaim=False)
        except memory.OutOfMemoryError:
            return False
        return True

    def cache(self, request: Request) -> torch.Tensor:
        shape = self.model.cache_shape(len(request.tokens))
        return self.arena.tensor(torch.float32, shape, request.slot * self.slot_bytes)

    def release(self, request: Request) -> None:
        self.arena.decommit(request.slot * self.slot_bytes, self.slot_bytes)
        self.free_slots.append(request.slot)
        self.running.remove(request)
        request.slot, request.cached = -1, 0


def train(ctx: device_contexts.DeviceContext) -> None:
    """Stands for a trainer that needs the device to itself."""
    layer = torch.nn.Linear(512, 512)
    memory.move(layer, ctx.place, tag="trainer")
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        layer(torch.ones(8, 512, device=ctx.device)).square().mean().backward()
        optimizer.step()
    show("While the engine sleeps", ctx.place)


def serve(server: Server, requests: list[Request]) -> None:
    server.waiting.extend(requests)
    place, has_trained = server.ctx.place, False
    while server.waiting or server.running:
        server.step()
        if not has_trained and len(server.waiting) + len(server.running) <= len(requests) // 2:
            show("Halfway", place)
            # On a machine with no accelerator, `pinned` stands for the other side.
            memory.sleep("engine", to="pinned")
            train(server.ctx)
            memory.wake("engine")
            has_trained = True
    show("Idle", place)


def show(when: str, place: memory.Place) -> None:
    held = {name: tag.current for name, tag in memory.tag_stats(place).items()}
    names = ("weights", "tenant", "trainer")
    parts = [f"{name} {memory.format_size(held.get(name, 0))}" for name in names]
    print(f"{when}, {place} holds: {', '.join(parts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--place", help="default: the current accelerator, else the CPU")
    parser.add_argument("--model", help="a GPT-2 checkpoint, such as distilbert/distilgpt2")
    parser.add_argument("--prompt", action="append", help="one for each request")
    parser.add_argument("--tokens", type=int, default=40, help="the length of the longest answer")
    parser.add_argument("--budget", help="for the arena; default: a third of what all would take")
    arguments = parser.parse_args()

    memory.init()
    ctx = device_contexts.get(arguments.place)
    print(ctx.summary())
    model = GPT2.load(arguments.model) if arguments.model else GPT2.random()
    prompts = [model.encode(text) for text in arguments.prompt or PROMPTS]
    requests = [
        Request(list(prompt), len(prompt) + max(arguments.tokens - 3 * (number % 8), 1))
        for number, prompt in enumerate(prompts)
    ]
    if not all(prompts) or max(each.end for each in requests) > model.positions:
        sys.exit(f"each prompt and --tokens must come to 2 to {model.positions} tokens")

    server = Server(ctx, model, slots=64)
    sizes = [server.whole_pages(each.end) for each in requests]
    memory.tag("tenant", limit=arguments.budget or max(sum(sizes) // 3, *sizes))
    serve(server, requests)
    peak = memory.tag_stats(ctx.place)["tenant"].peak
    print(
        f"Served {len(requests)} requests, up to {server.most_at_once} at once, with "
        f"{server.preemptions} preemptions. The arena's peak was {memory.format_size(peak)}, "
        f"and one full context takes {memory.format_size(server.slot_bytes)}."
    )
    for prompt, request in zip(prompts, requests, strict=True):
        print(model.decode(request.tokens))
        if arguments.model and request.tokens != model.reference(prompt, request.end):
            sys.exit("Those tokens differ from transformers'.")
    if arguments.model:
        print("All tokens are the same as those of transformers.")


if __name__ == "__main__":
    main()
