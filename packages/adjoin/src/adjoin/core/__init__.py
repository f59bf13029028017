"""Tensors, devices, dispatch and automatic differentiation."""
