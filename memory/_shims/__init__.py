"""The C++ that is compiled against the installed torch, and what builds and caches it."""
