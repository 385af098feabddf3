"""What is computed, as plain TIR."""
