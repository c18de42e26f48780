"""What callers see: places, the method table and its functions, Buffer, streams and Backend.

Nothing here knows an allocator.
"""
