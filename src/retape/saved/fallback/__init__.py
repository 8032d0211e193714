"""The tape without its C++ engine: plain saved-tensor hooks that move tensors, and never replay.

No dispatch mode is involved, since torch takes other kernels for some functions under any mode. So
the bits are plain PyTorch's, and all that is known of a tensor comes from autograd's graph.
"""
