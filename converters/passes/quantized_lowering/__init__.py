"""From dequantize → op → quantize to quantized ops, and from those to what a target runs."""
