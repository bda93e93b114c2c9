"""What the graphs and the runtime agree on: roles, tensors' names and sizes."""

GRAPH_VERSION = 2  # graphs of any other are written again from the lasting part

# The graphs that an fp32 bundle holds for the CPU alone, and their quantised weights.
ENCODER, BODY, SHORTLIST, HEAD, TWIN = "encoder.cpu", "verify.cpu", "shortlist.cpu", "head.cpu", "twin.cpu"
CPU_GRAPHS = ENCODER, BODY, SHORTLIST, HEAD, TWIN
CPU_WEIGHTS = "cpu.safetensors"

TOP = 32  # candidates that the `scores` graph returns for each position
RANKED = 4  # ids that the shortlist puts in order, so that a ban on the best few needs no second look
UNDECIDED = -2  # the id that the shortlist gives where it cannot prove which is best


def attention_names(kind: str, layers: int) -> list[str]:
    """Graph names of a cache's tensors: `self.0.key`, `self.0.value`, `self.1.key`, ..."""
    return [f"{kind}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def updated(name: str) -> str:
    """The graph output that must be bound to the same buffer as the cache input `name`."""
    return f"{name}.updated"
