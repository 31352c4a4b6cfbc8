"""Run by its path, in a Python with no site-packages."""

import sys

sys.path.append(__file__.rsplit("/", 4)[0])
from kernsmith.compile.launcher.launch import main

sys.exit(main(*sys.argv[1:]))
