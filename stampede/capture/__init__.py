"""Compiling and CUDA-graphing tensor functions, and proving that this changed nothing."""
