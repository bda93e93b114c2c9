"""Results that were pickled with their edits refer to `Edit` in this module."""

from seqdraft.runtime.text.edits import Edit

__all__ = ["Edit"]
