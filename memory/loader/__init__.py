"""DataLoader batches on the shared place. Start with workers.py."""
