"""CPU kernels: Numba around explicit LLVM vectors, compiled for the host and cached on disk.

They are exact by construction. Vector lanes run across outputs, each output adds its terms in
index order with fused multiply-adds, slices are added by one tree, and nothing uses `fastmath`. So rows, tiles,
threads, ranks and vector width change the speed of a result and never its bits.
"""
