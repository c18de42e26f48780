"""The compiled part: handles and dispatch for the interface, and the C++ in src/."""
