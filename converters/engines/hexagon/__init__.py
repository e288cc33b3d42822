"""The Hexagon compiler and emulator, and Qualcomm's own."""
