"""Read what a compiler has printed, which may be gigabytes, or have lines of megabytes."""

import os
import re

# ninja holds a command's whole output in memory, so it is shown only this much, and the end.
SHOWN_BYTES = 1 << 20
_END_BYTES = 8192
_ERROR_BYTES = 16384  # Of an error in between, with what follows it.
_LONGEST_LINE = 1000
_COLOUR = rb"\x1b\[[\d;]*[mK]"  # ccache has gcc write these, and takes them out later.
_ERROR = rb'(?m)^[^"|\n]{0,1000}(error|fatal)\b( #[\w-]+)? *: |undefined reference'


def excerpt(log: str) -> bytes:
    """Return all of a short log. Of a long one: its start, the first error after that, and its end."""
    if not os.path.exists(log):
        return b""
    end = os.path.getsize(log) - _END_BYTES
    with open(log, "rb") as file:
        parts = [file.read(SHOWN_BYTES) + file.readline(_ERROR_BYTES)]
        while file.tell() < end and len(parts) == 1:
            start = file.tell()
            block = file.read(SHOWN_BYTES) + file.readline(_ERROR_BYTES)
            may_hold_one = b"error" in block or b"fatal" in block or b"undefined" in block
            if may_hold_one and (error := re.search(_ERROR, block)):
                file.seek(start + block.rfind(b"\n", 0, error.start()) + 1)
                parts.append(file.read(_ERROR_BYTES))
        file.seek(max(file.tell(), end))
        parts.append(file.read())
    return b"".join(part.removesuffix(b"\n") + b"\n" for part in parts if part)


def for_diagnosis(log: str) -> str:
    """Return the excerpt with each line cut short, so that no pattern takes long on it."""
    lines = re.sub(_COLOUR, b"", excerpt(log)).split(b"\n")
    return b"\n".join(line[:_LONGEST_LINE] for line in lines).decode(errors="replace")


def blames_the_source(log: str) -> bool:
    """Tell whether a compiler's output explains its failure."""
    lines = for_diagnosis(log).splitlines()
    suspects = (line for line in lines if re.search("error|fatal|Killed|signal 9", line))
    pattern = r"[:(]\d+[:)].*\berror\b|ptxas.*(error|fatal)|Killed|signal 9"
    return any(re.search(pattern, line) for line in suspects)


def missing_header(log: str) -> str:
    """Return the header that a compiler says it can't find, or ""."""
    missing = re.search(r"error: '?(\S+?)(: No such file|' file not found)", for_diagnosis(log))
    return missing[1] if missing else ""
