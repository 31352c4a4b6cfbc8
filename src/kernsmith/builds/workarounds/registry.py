"""The workarounds that start a wheel's build again. Of two guesses that fit, the earlier is tried first."""

from kernsmith.builds.workarounds import (
    build_tools,
    compile_errors,
    gpu_answers,
    older_cuda,
    toolkit_folder,
)
from kernsmith.builds.workarounds.base import Workaround

WORKAROUNDS: tuple[type[Workaround], ...] = (
    compile_errors.CommonVariables,
    compile_errors.MissingCudaLibrary,
    compile_errors.DriverStub,
    compile_errors.SuppliedHeaders,
    compile_errors.SharedTemplateStubs,
    compile_errors.OlderCccl,
    compile_errors.NewerPybind11,
    compile_errors.OldNvtx,
    build_tools.OlderSetuptools,
    build_tools.ToolCaps,
    build_tools.TargetPackages,
    build_tools.UndeclaredPackage,
    build_tools.OwnPip,
    build_tools.StaleCythonOutput,
    build_tools.OlderCMake,
    build_tools.OlderCython,
    toolkit_folder.OwnToolkitFolder,
    older_cuda.OlderCuda,
    gpu_answers.WithoutAnswers,
)
