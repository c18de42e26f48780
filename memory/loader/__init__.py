"""DataLoader batches on the shared place. Start with workers.py."""

# Under `run`, torch's import turns the loaders on. That must not find a module here half imported.
import torch  # noqa: F401
