"""Does a CCCL change break PyTorch's CUDA sources, and where?"""

from kernsmith.builds.build import Build
from kernsmith.recipes.cccl import bisect, candidate, sources, verdict
from kernsmith.recipes.cccl.options import CcclOptions

__all__ = ["CcclOptions", "pytorch_cccl"]

ARCHS = "7.5 8.0 9.0 10.0 12.0"  # As far as the toolkit has them.


def pytorch_cccl(build: Build[CcclOptions]) -> None:
    """Compile PyTorch's CUDA sources with another CCCL, and say which of them that breaks."""
    options = build.options
    build.choose_tools(default_arch=ARCHS, torch=options.quick, disk_gib=2 if options.quick else 15)
    cccl = candidate.named_by(options)
    ends = bisect.fetch_history(build, cccl)  # None without --bisect.

    # PyTorch and its build requirements, and then CCCL's headers in a private copy of the toolkit.
    if options.quick:
        build.say(
            "--quick is the narrower check: it covers torch's headers, not PyTorch's sources."
        )
        build.require("cmake", "ninja")
    else:
        pytorch = build.fetch(
            options.pytorch_repo, options.pytorch_ref, name="pytorch", shallow=True
        )
        build.require("cmake", "ninja", *sources.requirements_of(build, pytorch))
    if ends:
        version = candidate.use(build, bisect.history(build), ends.good)
    else:
        version = candidate.use(build, cccl, options.cccl_tag)
    build.report.results |= {"cccl_version": version, "quick": options.quick}

    # Configure, see that CMake has taken that toolkit, and list libtorch_cuda's CUDA objects.
    if options.quick:
        ninja, compiles = sources.quick(build)
    else:
        ninja, arguments = sources.build_folder(build, pytorch)
        cmake = build.cmake["-S", pytorch, "-B", ninja.folder, "-G", "Ninja", arguments]
        build.run(cmake.with_env(**ninja.env, SCCACHE_NO_DIST_COMPILE="1"), "Configure PyTorch")
        compiles = sources.cuda_targets(build, ninja)
    candidate.prove(ninja, compiles)

    # Compile them all. What fails is tried with the toolkit's own CCCL, to see which is to blame.
    targets = sources.share(list(compiles), options.target, options.shard)
    build.report.results["targets"] = targets
    if compiles and not targets:
        build.warn(f"shard {options.shard} holds none of the {len(compiles)} targets")
    elif ends:
        bisect.search(build, ninja, compiles, ends, targets)
    else:
        failed = ninja.compile("Compile the CUDA targets", targets)
        anyway = ninja.compile_with_own_cccl({name: compiles[name] for name in sorted(failed)})
        verdict.judge(build, str(version), targets, failed, anyway)
