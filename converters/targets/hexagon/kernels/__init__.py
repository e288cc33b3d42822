"""The tuned kernels. `table` lists them, the other files plan their calls, and their C is in ../c."""
