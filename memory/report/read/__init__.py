"""From any input to the life of each block. Start with reading.py."""
