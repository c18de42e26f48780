from typing import final

@final
class HostRange:
    address: int
    nbytes: int
    def __init__(
        self,
        nbytes: int,
        alignment: int,
        sparse: bool = False,
        huge_pages: bool | None = None,
        shared: bool = False,
    ) -> None: ...

def container_limits(root: str = "") -> list[tuple[int, int]]: ...
def trim_malloc() -> None: ...
