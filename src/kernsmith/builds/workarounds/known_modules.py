"""The well-known packages that old projects import without declaring them.

Only these are ever added: a package that is guessed from a module's name may be a stranger's.
One with rival builds, as cv2 has, or one that is tied to a release of torch, is the user's to choose.
"""

_NAMED_ALIKE = """
    numpy scipy pandas matplotlib h5py numba sympy networkx tqdm six einops imageio trimesh plyfile
    psutil requests jinja2 packaging pybind11 cffi ninja cmake yacs easydict termcolor tabulate
"""
PACKAGE_FOR_MODULE = {
    **{name: name for name in _NAMED_ALIKE.split()},
    "Cython": "cython",
    "PIL": "pillow",
    "setuptools_scm": "setuptools-scm",
    "skbuild": "scikit-build",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
