"""The instruction table, and the TensorIntrins that are made from it on demand."""
