"""How saved tensors are kept: rules, limits, packing, and the checks on what comes back."""
