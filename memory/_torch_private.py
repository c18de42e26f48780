"""Every private name of torch's that the library uses. Importing this does not load torch.

Each is in torch 2.10, the oldest that is supported, to 2.14, the newest that was looked at, unless
its docstring says otherwise.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

_MEMBERS = ("_modules", "_parameters", "_buffers")
# Under these names torch.compile, FSDP and activation checkpointing hold the module that they wrap.
WRAPPED_MODULE_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def _native() -> Any:
    import torch

    return torch._C


def private_use_name() -> str:
    return str(_native()._get_privateuse1_backend_name())


def uses_cxx11_abi() -> bool:
    return bool(_native()._GLIBCXX_USE_CXX11_ABI)


def has_xpu() -> bool:
    return bool(_native()._has_xpu)


def count_cuda_devices_without_driver() -> int:
    """Through NVML or amdsmi, or -1. `device_count` would then ask the runtime, and start it."""
    import torch

    count = torch.cuda._device_count_amdsmi if torch.version.hip else torch.cuda._device_count_nvml
    return int(count())


def has_cuda_context(index: int) -> bool:
    """In CUDA and ROCm builds only."""
    return bool(_native()._cuda_hasPrimaryContext(index))


def device_index_reader(kind: str) -> Callable[[], int] | None:
    """`current_device` without its Python frames. CUDA, ROCm and XPU builds have one."""
    return getattr(_native(), f"_{kind}_getDevice", None)


def extension_path() -> str:
    """The library that links to all of torch's own."""
    return str(_native().__file__)


def cuda_device_switches() -> tuple[Callable[[int], int], Callable[[int], int]]:
    """To a device, and back from it without making a context on the one that was left."""
    return _native()._cuda_exchangeDevice, _native()._cuda_maybeExchangeDevice


def when_started(kind: str, function: Callable[[], None]) -> None:
    """Calls it now if torch has started the driver, and otherwise as part of that."""
    import torch

    getattr(torch, kind)._lazy_call(function)


def allocator_segments(kind: str) -> list[dict[str, Any]]:
    """`memory_snapshot`, which also works while torch is starting. For XPU from torch 2.11."""
    return list(getattr(_native(), f"_{kind}_memorySnapshot")(None)["segments"])


def record_stream_below(keys: Any, tensor: Any, stream: Any) -> None:
    """torch's own kernel, for one that stands at the dispatch key BackendSelect."""
    import torch

    below = keys & _native()._dispatch_keyset_full_after(_native().DispatchKey.BackendSelect)
    torch.ops.aten.record_stream.default.redispatch(below, tensor, stream)


def has_storage(tensor: object) -> bool:
    return bool(_native()._has_storage(tensor))


class TensorCalls:
    """For the native handles. None of these runs Python, so torch.compile has nothing to trace."""

    def __init__(self) -> None:
        native = _native()
        self.tensor_address = native.TensorBase._cdata.__get__
        self.tensor_uses = native.TensorBase._use_count
        self.base = native.TensorBase._base.__get__
        # These two make no Python object for the storage, which would count as a user for good.
        self.storage_address = native._storage_address
        self.storage_uses = native._storage_Use_Count
        self.replay_view = native.TensorBase._view_func_unsafe  # on another base
        self.version = native.TensorBase._version.__get__
        self.increment_version = native._increment_version  # of a tuple of tensors
        self.set_versions = native._autograd._unsafe_set_version_counter
        self.without_torch_function = native.DisableTorchFunction
        # An autograd node has an attribute with this prefix for what it has saved. Reading one
        # calls no unpack hook.
        self.saved_prefix = "_raw_saved_"


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Keeps the user's function and dispatch modes away from our own operators."""
    with _native().DisableTorchFunction(), _native()._DisableTorchDispatch():
        yield


def can_swap_storages() -> bool:
    """From torch 2.12."""
    return hasattr(_native().StorageBase, "_swap_data_ptr_")


def swap_storages(first: Any, second: Any) -> None:
    """Exchanges their memory. See `can_swap_storages`."""
    first._swap_data_ptr_(second)


def worker_failure() -> Any:
    """The exception that is being handled, as a result that the loader raises."""
    import torch

    info: Any = torch.utils.data.get_worker_info()
    return torch._utils.ExceptionWrapper(where=f"in DataLoader worker process {info.id}")


def tensor_collation() -> tuple[dict[Any, Any], Callable[..., Any]]:
    """The default collate function's registry, and torch's own entry in it for tensors."""
    from torch.utils.data._utils import collate

    return collate.default_collate_fn_map, collate.collate_tensor_fn


def module_call_and_backward_code() -> tuple[CodeType, CodeType]:
    """The first has the module as its first local, and in no cell."""
    import torch

    calls = (torch.nn.Module._wrapped_call_impl, torch.autograd.backward)
    return inspect.unwrap(calls[0]).__code__, inspect.unwrap(calls[1]).__code__


def module_members(module: Any) -> list[dict[str, Any]]:
    """Copies of a module's own children, parameters and buffers, read with none of its code."""
    own = vars(module)
    return [dict(own[name].items()) if name in own else {} for name in _MEMBERS]


def wrapped_tensors(tensor: Any) -> list[Any] | None:
    """What a subclass such as DTensor keeps its data in. None if it has memory of its own."""
    import torch

    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return None
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [getattr(tensor, name) for name in names]


def data_address(tensor: Any) -> int:
    """0 if it has no memory. `const_data_ptr`, which newer releases have, copies no lazy clone."""
    try:
        address: int = getattr(tensor, "const_data_ptr", tensor.data_ptr)()
    except RuntimeError:
        return 0
    return address


def compiles_one_graph() -> bool:
    """For code that torch.compile is tracing: whether a graph break would be an error."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


def graph_inputs() -> list[Any]:
    """Of the graph that this thread is compiling. Each has the real value as `example`."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return [] if tracer is None else list(tracer.output.graphargs)


def guard_result(graph_input: Any, *methods: str) -> None:
    """The graph is compiled again if these, called on the input in a chain, give another value."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    source = graph_input.source
    for method in methods:
        source = CallFunctionNoArgsSource(AttrSource(source, method))
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


# These two leave the marks of torch.compile's own decorators, which would import it.


def compile_as(function: Any, replacement: Callable[..., object]) -> None:
    """Have torch.compile trace `replacement` in place of `function`."""
    function._torchdynamo_inline = replacement


def compile_as_constant(function: Any) -> None:
    """Have torch.compile call `function` once, and keep the result."""
    function._dynamo_marked_constant = True


compile_as_constant(compiles_one_graph)


def dense_storage_id(tensor: Any) -> int:
    """The same for all tensors on a storage. 0 unless it is a plain strided tensor."""
    import torch

    with torch._C.DisableTorchFunction():
        is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if not is_plain or tensor.layout != torch.strided or tensor.is_nested:
            return 0
        if tensor.is_quantized or not has_storage(tensor):
            return 0
        return int(_native()._storage_address(tensor))


def set_bits(tensor: Any, is_conj: bool, is_neg: bool) -> None:
    """Makes it a conjugate or a negative view."""
    _native()._set_conj(tensor, is_conj)
    _native()._set_neg(tensor, is_neg)


def storage_uses(tensor: Any) -> int:
    """How many tensors and storage objects its storage has."""
    return int(_native()._storage_Use_Count(_native()._storage_address(tensor)))
