"""The place `shared`, and the messages that carry its blocks to other processes."""
