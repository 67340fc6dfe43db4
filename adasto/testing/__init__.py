"""Statistical assertions for pytest.

An assertion passes only if a whole interval lies in the allowed range. So it passes a false claim
with probability at most `error_rate`, in each cell, and too few runs make it fail.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
