"""Errors that say what went wrong, and what to do about it."""

import errno
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager


class KernsmithError(Exception):
    """A failure that is shown without a traceback. `details` quotes the evidence."""

    def __init__(self, message: str, fix: str = "", *, cause: str = "", details: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.cause = cause
        self.details = details


class SettingError(KernsmithError):
    """A request that is wrong on any machine, so that a dry run fails too."""


class MachineError(KernsmithError):
    """Something that this machine lacks. A dry run only warns of it."""


class CheckError(KernsmithError):
    """A file that is not what was asked for."""


@contextmanager
def origin(where: object) -> Iterator[None]:
    """Prefix each SettingError of the block with where the setting came from."""
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{where}: {error.message}", error.fix) from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the fix for a name that isn't one of `known`: the nearest one, or all of them."""
    import difflib

    names = sorted(known)
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names)}."


def require_known(problem: str, names: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first name that isn't `known`. The error says `problem`, and then that name."""
    for name in names:
        if name not in known:
            raise SettingError(f"{problem} {name!r}", suggestion(name, known))


def from_os_error(error: OSError) -> MachineError:
    """Turn a failed system call into an error that names the path and a fix."""
    elsewhere = "choose another place with --output-dir or --work-dir."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        fix = f"Free some disk space, or {elsewhere}"
    elif error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        fix = f"Check its permissions and that it isn't mounted read-only, or {elsewhere}"
    elif error.errno in (errno.EEXIST, errno.ENOTEMPTY):
        fix = "A work folder is kept from one run to the next. Remove that first, or reuse it."
    else:
        fix = "Check the path, and run again."
    path = error.filename2 or error.filename
    return MachineError(f"{path}: {error.strerror}" if path else str(error), fix)


def translated(error: BaseException) -> BaseException:
    """Turn the errors that the machine can cause anywhere into ones with a fix."""
    # plumbum's error for a failed command is an OSError too, but has no number.
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return from_os_error(error)
    if isinstance(error, UnicodeEncodeError):
        problem = f"this locale's {error.encoding} can't hold {error.object[error.start]!a}"
        return MachineError(problem, "Set PYTHONUTF8=1, or choose a UTF-8 locale.")
    return error
