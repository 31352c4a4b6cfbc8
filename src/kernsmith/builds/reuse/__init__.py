"""Reuse of a whole wheel. The last build, the store and "nothing to do" all go by one record.

What is known beforehand makes a `BuildKey`. What the build then reads makes an `InputRecord`. A wheel
is reused if its key is this build's, and each input in its record has the same value on this machine.

`recording` makes a record after a build, and `input_reader` compares one with the machine.
"""
