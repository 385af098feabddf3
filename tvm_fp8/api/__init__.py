"""The public calls that take a module, whether of TIR or of Relax."""
