"""Fuses dequantize → op → quantize into quantized ops, and lowers those to what a target runs."""
