"""What runs in a program while it is recorded, and the files that it writes."""
