"""Reuse of a whole wheel. The last build, the store and "nothing to do" all go by one record.

What is known beforehand makes a `Key`. What the build then reads makes a `Record`. A wheel is
reused if its key is this build's, and each input in its record is the same on this machine.
"""
