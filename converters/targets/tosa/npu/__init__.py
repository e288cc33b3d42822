"""With profile=int, brings integer ops to the forms that an NPU runs well. Vela's estimates for Ethos-U chose them."""
