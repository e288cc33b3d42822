"""Builds and runs Hexagon bundles, with zig and QEMU or with Qualcomm's QNN."""
