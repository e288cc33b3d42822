"""The option quantize=w4: weights in blocks of 4 bits, with no calibration. Activations stay float."""
