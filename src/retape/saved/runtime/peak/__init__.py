"""A limit on all the tensor memory of a device, and what it takes to measure that."""
