"""The expert-parallel implementation that transformers knows as "hmoe", and the swap of a model in memory."""
