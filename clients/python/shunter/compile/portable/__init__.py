"""Compiles ONNX, StableHLO, JAX and PyTorch for every target, with IREE as the code generator.

A front end gives a Source. `lowering` has IREE turn it into kernels and a host program, which
`interpreter` runs on symbolic sizes to get the module's commands. Nothing of IREE's runtime or
formats reaches the module.
"""
