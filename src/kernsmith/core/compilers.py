"""What gcc, clang and nvcc read from the environment, and how they list what they have read.

The launcher imports this once for each compile, so it imports little of Python and none of kernsmith.
"""

import os
import re

COMPILERS_READ = """
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH COMPILER_PATH GCC_EXEC_PREFIX SOURCE_DATE_EPOCH SDKROOT
    CCC_OVERRIDE_OPTIONS GNUTARGET NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS NVCC_CCBIN INCLUDES
    SYSTEM_INCLUDES CUDAFE_FLAGS NVVM_FLAGS PTXAS_FLAGS HIPCC_COMPILE_FLAGS_APPEND
""".split()
LINKERS_READ = "LIBRARY_PATH LD_RUN_PATH LDEMULATION LIBRARIES HIPCC_LINK_FLAGS_APPEND".split()


def compiler_variables(*, links: bool = True) -> dict[str, str]:
    """Return the variables that shape what a compiler makes. nvcc's thread count doesn't.

    Without `links`, the linker's are left out, so that mending a link compiles nothing again.
    """
    names = COMPILERS_READ + (LINKERS_READ if links else [])
    variables = {}
    for name in filter(os.environ.get, names):
        value = re.sub(r"\s*--threads=\d+", "", os.environ[name])
        if value:
            variables[name] = value
    return variables


def parse_search_path(output: str) -> list[str]:
    """Return the folders in what gcc or clang prints for `-E -v`, in the order of the search."""
    listing = output.partition("search starts here:")[2].partition("End of search list.")[0]
    return [line[1:] for line in listing.splitlines() if line.startswith(" ")]


def parse_depfile(text: str, *, is_escaped: bool = True) -> list[str]:
    """Return the inputs of a Makefile's first rule. A linker writes one a line, unescaped."""
    first_rule = re.split(r"(?<!\\)\n", text, maxsplit=1)[0]
    inputs = re.split(r":(?:\s|$)", first_rule, maxsplit=1)[-1]
    if not is_escaped:
        return [line.strip() for line in inputs.split("\\\n") if line.strip()]
    words = re.findall(r"(?:\\[ #]|\S)+", inputs.replace("\\\n", " "))
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words]


def format_depfile(target: str, inputs: list[str]) -> str:
    """Return the Makefile rule that `parse_depfile` reads."""
    escaped = (re.sub(r"([ #])", r"\\\1", path).replace("$", "$$") for path in inputs)
    return f"{target}: " + " \\\n ".join(escaped) + "\n"
