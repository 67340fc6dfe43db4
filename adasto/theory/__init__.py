"""What Gadat and Gavra (JMLR 23(228), 2022) prove, as tools. docs/mathematics.md has the maths."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
