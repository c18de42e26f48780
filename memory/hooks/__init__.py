"""install(): ordinary tensors and arrays on our pools. Start with installation.py."""
