"""Running the encoder and the decoder on a batch of rows, and the caches between them."""
