"""Loops, products and scatters over awkward shapes and strides."""

from kernel_cases import every_case


@every_case
def test_matches_the_reference(webgpu, case):
    webgpu.check(*case[0](*case[1:]), tolerance=4e-6)
