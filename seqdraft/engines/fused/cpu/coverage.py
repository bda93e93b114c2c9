"""Which of a bundle's graphs the CPU's kernels replace, and why the other graphs stay on ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path

from seqdraft.bundle.drafters import check_files, damaged
from seqdraft.bundle.folder import Bundle
from seqdraft.bundle.graphs import Graphs
from seqdraft.bundle.signatures import drafter_tensors
from seqdraft.engines.fused.cpu.library import instruction_sets
from seqdraft.engines.fused.network import NetworkSpec, read_model, read_network
from seqdraft.engines.fused.plan import unsupported_feature
from seqdraft.errors import SeqdraftError

ROLES = {"int8": ("encoder", "verify", "scores"), "fp32": ("encoder", "body", "head", "twin", "shortlist", "scores")}
LANES = 8
MOST_INPUTS = 1 << 16  # more products than this could overflow an int32 accumulator


def obstacle(bundle: Bundle, sets: Sequence[str]) -> str | None:
    """Why every graph must run on ONNX Runtime, on a processor with those instruction sets."""
    if (precision := bundle.manifest.precision) not in ROLES:
        return f"the kernels take int8 and fp32, and it is {precision}"
    if not sets:
        return "this processor has neither AVX2 nor Arm's dot products"
    network = read_model(bundle)
    return unsupported_feature(network) or _unsupported_size(network)


def covered_roles(bundle: Bundle, sets: Sequence[str]) -> list[str]:
    if obstacle(bundle, sets):
        return []
    manifest = bundle.manifest
    left = {
        "encoder": manifest.precision == "int8" and "AMX" in sets[0],  # ONNX Runtime uses AMX, and the kernels do not
        "scores": manifest.architecture.audio,  # only the graph has the timestamp rules
    }
    return [role for role in ROLES[manifest.precision] if not left.get(role)]


def covered_drafter(bundle: Bundle, folder: Path) -> NetworkSpec | None:
    """The trained drafter in that folder, if the kernels take its design and sizes.

    The kernels do no bounds checks, so the tensors that the drafter's graphs list must be the declared ones.
    """
    if (network := read_network(bundle, folder)) is None or (config := network.drafter) is None:
        return None
    declared = drafter_tensors(bundle.manifest, config)
    for graph in Graphs(folder, check_files(bundle.drafters[folder.name]).graphs, ("cpu", "portable")).all():
        for name, kind in graph.signature.items():
            if declared.get(name, kind) != kind:
                raise damaged(folder, f"{name} in {graph.path.name} is listed as {kind}, which does not fit its config")
    widths = config.width, config.ffn, *[config.width // config.heads] * bool(config.attention_layers)
    return None if any(width % LANES or width > MOST_INPUTS for width in widths) else network


def describe(bundle: Bundle, sets: Sequence[str] | None = None) -> str:
    try:
        sets = instruction_sets() if sets is None else sets
    except SeqdraftError:
        return "nothing, since the kernels do not load. The device cpu-onnx runs without them"
    if reason := obstacle(bundle, sets):
        return f"ONNX graphs, since {reason}"
    exception = "" if "encoder" in covered_roles(bundle, sets) else "; an ONNX graph for the encoder"
    return f"fused kernels ({sets[0]}){exception}"


def _unsupported_size(network: NetworkSpec) -> str | None:
    """A size that the kernels do not take."""
    model = network.architecture
    stacks = {"encoder": model.encoder, "decoder": model.decoder}
    if odd := [stack.head_dim for stack in stacks.values() if stack.head_dim % LANES]:
        return f"its heads are {odd[0]} wide, which is no multiple of {LANES}"
    names = (f"{side}.{layer}.ffn.out.weight" for side, stack in stacks.items() for layer in range(stack.layers))
    widths = [
        model.width,
        *([model.audio.mels] if model.audio else []),
        *(width for name in names for width in network.weights.shape(name)),
    ]
    if odd := [width for width in widths if width % LANES or width > MOST_INPUTS]:
        return f"it has a layer {odd[0]:,} wide, which is no multiple of {LANES} up to {MOST_INPUTS:,}"
    return None
