"""Which of a bundle's graphs the GPU's kernels can replace, and why the other graphs stay on ONNX Runtime."""

from pathlib import Path

from seqdraft.bundle.folder import Bundle, drafter_folders
from seqdraft.engines.fused.cuda import launches
from seqdraft.engines.fused.cuda.tiling import MOST_SHARED
from seqdraft.engines.fused.network import NetworkSpec, read_network
from seqdraft.engines.fused.plan import unsupported_feature
from seqdraft.errors import SeqdraftError

OLDEST = (8, 0)  # compute capability, for the tensor cores' instructions


def card_obstacle(capability: tuple[int, int]) -> str | None:
    """Why every model must run on its graphs on such a card."""
    return "the kernels need compute capability {}.{}".format(*OLDEST) if capability < OLDEST else None


def obstacle(bundle: Bundle, folder: Path) -> str | None:
    """Why the model, or the drafter in that folder, must run on its graphs."""
    if (precision := bundle.manifest.precision) not in ("fp16", "bf16"):
        return f"the kernels take fp16 and bf16, and it is {precision}"
    return obstacle_in_half(bundle, folder)


def covered_network(bundle: Bundle, folder: Path) -> NetworkSpec | None:
    """The model, or the drafter in that folder, if the kernels can run it."""
    return None if obstacle(bundle, folder) else read_network(bundle, folder)


def obstacle_in_half(bundle: Bundle, folder: Path) -> str | None:
    """Like `obstacle`, but as if the model or the drafter were in half precision."""
    try:
        network = read_network(bundle, folder)
    except SeqdraftError:
        return "it is damaged"
    if network is None:
        return "the kernels do not cover its design"
    return unsupported_feature(network) or _unsupported_size(network, bundle.manifest.capacity.source)


def describe(bundle: Bundle) -> str:
    """What runs on a GPU that passes the probe."""
    if reason := obstacle(bundle, bundle.path):
        return f"ONNX graphs, since {reason}"
    exceptions = ["the audio encoder"] * bool(bundle.manifest.architecture.audio)
    for folder in drafter_folders(bundle.path):
        if reason := obstacle(bundle, folder):
            exceptions.append(f"the {folder.name} drafter, since {reason}")
    return "; ".join(["fused kernels", *(f"an ONNX graph for {each}" for each in exceptions)])


def head_dims(network: NetworkSpec) -> list[int]:
    if network.drafter and not network.drafter.attention_layers:
        return []
    return sorted({network.architecture.encoder.head_dim, network.architecture.decoder.head_dim})


def _unsupported_size(network: NetworkSpec, source: int) -> str | None:
    """A size that the kernels do not take."""
    model, drafter = network.architecture, network.drafter
    if odd := [size for size in head_dims(network) if size not in launches.HEAD_DIMS]:
        return f"its heads are {odd[0]} wide, and not 32, 64 or 128"
    names = ("encoder.0.ffn.out", "decoder.0.ffn.out", "heads.out")
    widths = [model.width, *(shape[1] for name in names if (shape := network.weights.shape(f"{name}.weight")))]
    if odd := [width for width in widths if width % 8]:
        return f"it has a layer {odd[0]} wide, which is no multiple of 8"
    shared = {
        "its max_output is too large": launches.visible_keys_bytes(
            1, network.longest + (drafter.block if drafter else 0)
        ),
        "it is too wide": 8 * model.width,
    }
    if drafter and drafter.copies:
        shared["its max_source is too large"] = launches.alternatives_bytes(len(drafter.shortlist), source + 15)
    return next((reason for reason, size in shared.items() if size > MOST_SHARED), None)
