"""FlashInfer wheels that hold their prebuilt kernels."""

from functools import partial

from kernsmith.builds.build import Build
from kernsmith.builds.reuse.commands import CommandsReuse
from kernsmith.recipes.flashinfer import packaging, tree
from kernsmith.recipes.flashinfer.aot import Aot
from kernsmith.recipes.options import FlashInferOptions

__all__ = ["FlashInferOptions", "flashinfer_wheel"]

ARCHS = "7.5 8.0 8.9 9.0a 10.0a 12.0"  # As far as the toolkit has them.


def flashinfer_wheel(build: Build[FlashInferOptions]) -> None:
    """Compile FlashInfer's kernels ahead of time, and publish or install its wheels."""
    options = build.options
    adjust = partial(as_flashinfer_takes_them, build)
    build.choose_tools(
        default_arch=ARCHS, adjust_archs=adjust, min_arch="7.5", torch=True, disk_gib=10
    )
    source = tree.source_of(build)

    last_build = CommandsReuse(build.context, build.toolbox.plan, source)
    if not last_build.restore():
        # Clone it, and install what its build imports beside a torch that fits the toolkit.
        flashinfer = tree.read(build, build.fetch(source, name="flashinfer"))
        build.require(
            *flashinfer.needs,
            optional=flashinfer.imports(build),
            torch_below=flashinfer.torch_below,
        )

        # `python -m flashinfer.aot`, for the ops that are asked for, up to where it would call ninja.
        aot = Aot(build, flashinfer)
        listing = build.python[aot.prepare_listing(), options.aot_args].with_env(**aot.listing_env)
        build.run(listing.with_cwd(flashinfer.folder), "List the ops")
        ops = aot.chosen_ops()
        ninja = build.ninja["-C", aot.objects, "-f", aot.ninja_file].with_env(**aot.env)
        if options.check:
            aot.preprocess(ninja, ops)
        elif not options.list_ops:
            aot.compile(ninja, ops)
            first, *others = packaging.make_wheels(aot, ops, source)
            is_found = partial(aot.check_found_at_run_time, ops)
            build.publish(
                first, beside=others, codes=[], check=is_found, manylinux=options.manylinux
            )
        last_build.remember(build.toolbox.publisher())

    if options.list_ops:
        build.say("\n".join(build.report.results["ops"]))
    elif options.install:
        build.install(*(artifact.path for artifact in last_build.artifacts))


def as_flashinfer_takes_them(
    build: Build[FlashInferOptions], archs: list[str], cuda: tuple[int, int]
) -> list[str]:
    """Drop +PTX, and below CUDA 12.9 write 12.0a: there, 0.6.7 to 0.7.0 refuse a plain 12.0."""
    if any(arch.endswith("+PTX") for arch in archs):
        build.warn("FlashInfer builds no PTX: every arch gets a cubin, and nothing more")
    archs = [arch.removesuffix("+PTX") for arch in archs]
    if "12.0" not in archs or cuda >= (12, 9):
        return archs
    build.say("Building 12.0 as 12.0a, which every FlashInfer takes below CUDA 12.9.")
    return ["12.0a" if arch == "12.0" else arch for arch in archs]
