"""CUDA graphs: streams and their capture, graphs, and the cached wrapper."""
