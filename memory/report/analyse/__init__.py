"""From the lives of blocks to findings. summary.py gathers them."""
