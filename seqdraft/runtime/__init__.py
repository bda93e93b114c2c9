"""The draft-verify loop and what it is made of. It knows no backend by name, and nothing of export."""
