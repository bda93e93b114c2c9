"""What `bench` and `verify` do differently for a model that reads audio."""
