"""Whole models. Users reach these as `tvm_fp8.torch`, `.relax`, `.graph` and `.export`."""
