"""The reader of a cubin's .nv.info section, behind `inspect --kernels`."""

import struct

from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.artifacts.binaries.kernels import attributes_of

QUICK = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@QUICK
@given(
    st.lists(st.tuples(st.integers(0, 255), st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1)))
)
def test_a_cubins_attributes_read_back(records):
    unsized = struct.pack("<BBH", 3, 0x1B, 0xFF)
    data = b"".join(unsized + struct.pack("<BBHII", 4, kind, 8, *rest) for kind, *rest in records)
    assert list(attributes_of(data)) == [((kind, symbol), value) for kind, symbol, value in records]
