"""Read ELF files, fat binaries and wheels, and model the dynamic loader. Nothing here judges."""
