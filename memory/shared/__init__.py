"""The places `shared` and `disk`, the messages that carry their blocks, and shared data sets."""
