"""Runs a language model that Lowerdeck converted for QNN. It needs only onnxruntime and onnxruntime-qnn.

As a script, it continues a prompt with the likeliest token, again and again, and prints the new token ids.
"""

import argparse
import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
TYPES = {"tensor(float)": "float32"}  # ONNX Runtime's other names are NumPy's.


@cache
def qnn_devices() -> list[Any]:
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]


def open_step(folder: Path, step: Mapping[str, Any], provider: Mapping[str, str], emulates: bool) -> Any:
    import onnxruntime
    import onnxruntime_qnn as qnn

    options, file = onnxruntime.SessionOptions(), step["file"]
    options.log_severity_level = 3
    if step["compiled_from"]:
        backend = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
        options.add_provider_for_devices(qnn_devices(), {**backend, **provider})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_session_config_entry("ep.share_ep_contexts", "0" if emulates else "1")
        file = step["compiled_from"] if emulates else file
    return onnxruntime.InferenceSession(str(folder / file), options, enable_fallback=False)


class Model:
    def __init__(self, calls: list[dict[str, Any]], open_session: Callable[[Mapping[str, Any]], Any]) -> None:
        """`calls` is the manifest's `qnn.calls`. Each file is opened when it is first needed."""
        self.calls, self._open, self._sessions, self.tensors = calls, open_session, dict[str, Any](), dict[str, Array]()

    def _buffer(self, tensor: Any) -> Array:
        """Returns a tensor's memory. A cache's two names share it, and in another tier it keeps its first positions."""
        name = tensor.name.replace("present.", "past_key_values.")
        if (old := self.tensors.get(name)) is None or list(old.shape) != tensor.shape:
            self.tensors[name] = new = np.zeros(tensor.shape, TYPES.get(tensor.type, tensor.type[7:-1]))
            if old is not None:
                both = tuple(map(slice, map(min, old.shape, new.shape)))
                new[both] = old[both]
        return self.tensors[name]

    def fitting(self, entry: str, inputs: Mapping[str, Array]) -> list[dict[str, Any]]:
        """Returns the entry point's tiers that hold the call's last token, from the shortest."""
        end = inputs.get("position", 0) + inputs.get("count", 1)
        return [call for call in reversed(self.calls) if call["entry"] == entry and call["positions"] >= end]

    def run(self, entry: str, inputs: Mapping[str, Array], tier: int = 0) -> None:
        """Makes one call, whose results are then in `tensors`."""
        self.tensors |= {name: np.array(x) for name, x in inputs.items()}
        for step in self.fitting(entry, inputs)[tier]["steps"]:
            if step["file"] not in self._sessions:
                self._sessions[step["file"]] = self._open(step)
            session = self._sessions[step["file"]]
            binding = session.io_binding()
            for bind, tensors in (
                (binding.bind_input, session.get_inputs()),
                (binding.bind_output, session.get_outputs()),
            ):
                for tensor in tensors:
                    buffer = self._buffer(tensor)
                    bind(tensor.name, "cpu", 0, buffer.dtype.type, buffer.shape, buffer.ctypes.data)
            session.run_with_iobinding(binding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("most_new_tokens", type=int)
    parser.add_argument("ids", type=int, nargs="+")
    parser.add_argument("--source", type=np.load, help="an .npy file with what the encoder takes")
    parser.add_argument("--emulate", action="store_true", help="compile the graphs anew, for a machine without an HTP")
    arguments = parser.parse_args()
    manifest = json.loads((arguments.folder / "manifest.json").read_bytes())
    language, qnn = manifest["language"], manifest["qnn"]
    provider = {"htp_arch": qnn["arch"].removeprefix("v"), "soc_model": str(qnn["soc_model"])}
    model = Model(qnn["calls"], lambda step: open_step(arguments.folder, step, provider, arguments.emulate))
    if encoder := language["encoder"]:  # `run` pads each input with zeros, to the size that the graph takes.
        if arguments.source is None:
            parser.error("this model has an encoder, so it needs --source")
        source = arguments.source.astype(np.int32 if encoder["kind"] == "tokens" else np.float32)
        model.run("encode", {"source": source, "source_length": np.array(len(source), np.int32)})
    tokens, position = list(arguments.ids), 0
    for _ in range(min(arguments.most_new_tokens, language["context_length"] - len(tokens) + 1)):
        if len(tokens) - 1 == language["long_rope_after"]:  # From here on, all tokens have other rotary angles.
            position = 0
        while chunk := tokens[position : position + language["prefill_chunk"]]:
            numbers = {"tokens": chunk, "position": position, "count": len(chunk), "prompt_end": len(tokens)}
            model.run(
                "prefill" if chunk[1:] else "decode", {name: np.array(x, np.int32) for name, x in numbers.items()}
            )
            position += len(chunk)
        tokens.append(int(model.tensors["logits"].argmax()))
        print(tokens[-1], flush=True)
        if tokens[-1] in language["stop_tokens"]:
            break


if __name__ == "__main__":
    main()
