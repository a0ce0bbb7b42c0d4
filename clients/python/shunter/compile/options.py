"""Switches for the compiler's optimisations, so that a benchmark can measure each one."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Optimizations:
    # Bias, residual and ReLU inside a convolution.
    convolution_epilogue: bool = True
    # ReLU and tanh GELU inside a matrix product.
    gemm_activation: bool = True
    # A residual inside a matrix product.
    gemm_addend: bool = True
    # Products that share their input, such as query, key and value, as one.
    merge_gemms: bool = True
    # A 1x1 convolution as a matrix product.
    pointwise_as_gemm: bool = True
    # An image's few channels padded to what tensor cores take.
    pad_channels: bool = True
    # A stride-2 convolution of an image as a stride-1 one of its 2x2 blocks.
    space_to_depth: bool = True
    # Generated kernels start while their predecessor drains.
    early_launch: bool = True
    # Generated kernels that start early load the weights of the next products into the cache.
    prefetch: bool = True
    # Exact GELU of 16-bit types in fewer instructions.
    short_gelu: bool = True
    # Block sizes chosen by timing, when the GPU is at hand.
    tune: bool = True
