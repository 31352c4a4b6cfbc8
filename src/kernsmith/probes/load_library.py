"""Load a library of torch ops, and write the names of those that it registers to a file."""

import os
import sys
from pathlib import Path

import torch

before = set(torch._C._dispatch_get_all_op_names())
torch.ops.load_library(sys.argv[1])
Path(sys.argv[2]).write_text("\n".join(sorted(set(torch._C._dispatch_get_all_op_names()) - before)))
os._exit(0)  # Taking torch down would take a second.
