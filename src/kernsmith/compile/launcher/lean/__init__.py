"""Compile a source with only those parts of torch's umbrella headers that it can tell are there.

Nearly all the time of a torch extension's compile goes to parsing headers that it never uses. The
source is preprocessed in full, `selection` keeps each header that could matter to it, and `shims`
writes umbrellas that include just those, in their original order. Then it is preprocessed again,
and every file that is left must come out token for token as it did in full.
"""
