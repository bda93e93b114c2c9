"""From what a caller passes to rows, and from rows to what the caller gets."""
