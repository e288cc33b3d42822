"""jaxlib, which has XLA and the only StableHLO bindings on PyPI."""
