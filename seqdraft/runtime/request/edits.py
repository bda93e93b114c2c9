"""Results that were pickled with their edits name `Edit` by this module."""

from seqdraft.runtime.text.edits import Edit

__all__ = ["Edit"]
