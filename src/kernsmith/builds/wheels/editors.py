"""Tell editors how a local project's files are compiled."""

from kernsmith.builds.context import BuildContext
from kernsmith.builds.wheels.builder import BuiltWheel
from kernsmith.compile import database
from kernsmith.core.runtime import storage
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource


def describe_project(context: BuildContext, source: Source, built: BuiltWheel) -> None:
    """Write compile_commands.json in a local project, with its own paths in place of our copy's."""
    if not isinstance(source, FolderSource):
        return
    renamed = {str(built.project.folder): str(source.folder)}
    compiles = database.journalled(built.environment)
    if path := database.write(built.environment, source.folder, compiles, renamed):
        context.ledger.note(path, storage.sha256(path))
