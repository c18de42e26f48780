from typing import final

@final
class TorchAllocation: ...
