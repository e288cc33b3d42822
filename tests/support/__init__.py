import pytest

pytest.register_assert_rewrite(__name__ + ".checks", __name__ + ".quantized")
