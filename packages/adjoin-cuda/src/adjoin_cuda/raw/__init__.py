"""Users' own kernels, in CUDA C++ or PTX. Only `launching.py` needs a card."""
