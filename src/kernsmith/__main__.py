import sys

from kernsmith.cli import main

sys.exit(main())
