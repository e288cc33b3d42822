"""`backend=qnn`: the graph as ONNX in the forms that Qualcomm's HTP compiler takes, and its context binary."""
