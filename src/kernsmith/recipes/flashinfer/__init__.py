"""Build FlashInfer wheels that hold their prebuilt kernels."""
