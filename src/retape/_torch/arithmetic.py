"""Counting the arithmetic of an operator."""

import math
from collections.abc import Sequence

from retape._torch.operators import Product

Shape = Sequence[int]


def flops(kind: Product, inputs: Sequence[Shape], output: Shape, transposed: bool = False) -> int:
    """Count a matrix product, convolution or attention. Other operators count as 0."""
    if kind in (Product.MATMUL, Product.SUMMED_MATMUL):
        batch = inputs[-1][0] if kind is Product.SUMMED_MATMUL else 1
        return 2 * math.prod(output) * inputs[-2][-1] * batch
    if kind is Product.CONVOLUTION:
        return 2 * math.prod(inputs[0] if transposed else output) * math.prod(inputs[1][1:])
    if kind is Product.ATTENTION:
        query, key, value = inputs[:3]
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    return 0
