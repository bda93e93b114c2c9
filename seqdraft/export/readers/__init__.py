"""Where weights come from: a folder, the Hub, a pickle, memory, a LoRA adapter or fairseq."""
