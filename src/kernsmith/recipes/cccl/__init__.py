"""Check whether a version of CCCL breaks PyTorch's CUDA sources."""

from pathlib import Path

PROOF_SOURCE = Path(__file__).with_name("cccl_proof.cu")
QUICK_SOURCES = Path(__file__).with_name("quick")
