"""Lowering route 2: asynchronous tile kernels. docs/architecture.md walks through its passes."""
