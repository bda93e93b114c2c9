"""Optional dependencies."""

from importlib.util import find_spec

from seqdraft.errors import SeqdraftError


def require(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise SeqdraftError(f'{purpose} needs {module}, which is not installed. Run: pip install ".[{extra}]"')
