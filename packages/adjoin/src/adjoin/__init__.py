"""adjoin: train neural networks from Python, on any device."""

import pkgutil

# adjoin-nn installs its folders under this package's name.
__path__ = pkgutil.extend_path(__path__, __name__)
