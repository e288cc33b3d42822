"""Language models with `llm=true`. Nothing here runs on a device.

    .venv/bin/python -m benchmarks.language FOLDER [costs | answers | large | speed | qnn | qnn_large]...

costs: SmolLM2-135M's weights, launches, bytes and packets, and what converting it takes. answers: it and DistilGPT-2 on
each target. large: a model of Llama-3.2-1B's shape. speed: tokens a second on PoCL, beside llama.cpp on the same CPU.
qnn: Qualcomm's schedule and the KL divergence for SmolLM2 from its float model.
qnn_large: that schedule for the large one.
README.md here says how to fill FOLDER.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx

import converters
from benchmarks import processes
from converters.engines.language import calls_for
from converters.report import Report
from converters.targets.bundles import open_bundle
from tests.support.checks import assert_verified
from tests.support.decoders import decoder

LOWERDECK = Path(sys.executable).with_name("lowerdeck")
TARGETS = ["adreno", "hexagon", "stablehlo"]
QNN = {"backend": "qnn", "soc": "SM8650"}
CONTEXT, PROMPT, DECODED = 128, 64, 64
LLAMA_1B = {"layers": 16, "hidden": 2048, "heads": 32, "shared_heads": 8, "width": 64, "inner": 8192}
SMOLLM2 = {"layers": 30, "hidden": 576, "heads": 9, "shared_heads": 3, "width": 64, "inner": 1536, "vocabulary": 49152}
QUESTIONS = {
    "smollm2": ["What is the capital of France?"],
    "distilgpt2": ["What is the largest city in America? It is New", "--max-new-tokens", "3"],
}


def print_conversions(model, out):
    weights = model.with_name("model.onnx.data").stat().st_size
    print(f"The source's weights are {weights / 1e6:.1f} MB.\n\n| Target | weights.bin ÷ those | Seconds | MB |")
    for target in TARGETS:
        command = [LOWERDECK, "convert", model, "--target", target, "--out", out, "--option", "llm=true", "--no-verify"]
        timed, sampled = (processes.run([command], every, limit_seconds=600) for every in (5, 0.05))
        assert not timed.failure, timed.output
        share = (out / "weights.bin").stat().st_size / weights
        print(f"| {target} | {share:.2f} | {timed.seconds:.1f} | {sampled.megabytes:,.0f} |", flush=True)


def costs(folder, _):
    model, out, options = folder / "smollm2/model.onnx", folder / "out", {"llm": True, "context_length": CONTEXT}
    print_conversions(model, out)

    language = converters.convert(model, "adreno", out, verify=False, **options).language
    least = (out / "weights.bin").stat().st_size + 4 * language.cache_elements_per_token * CONTEXT
    decode, prefill = language.entries["decode"], language.entries["prefill"]
    print(f"Adreno: {decode.steps} launches a token, {prefill.steps} a chunk; {decode.bytes_moved / least:.3f} times")
    print(f"the weights and the cache are moved at {CONTEXT} tokens.")

    converters.convert(model, "hexagon", out, verify=False, emulation_seconds=1000, **options)
    for name, tokens in (("a token", [1]), ("a chunk", [1] * language.prefill_chunk)):
        _, run = open_bundle(out).run_calls(list(calls_for(tokens, CONTEXT - len(tokens), language)))
        print(f"Hexagon: {sum(step.whole for step in run.packets) / 1e6:.2f} M packets for {name}, on {run.engine}")


def answers(folder, _):
    print("| Model | Target | Engine | Largest error | Top token agrees | Answer |")
    for name, question in QUESTIONS.items():
        for target in TARGETS:
            # Float products are too slow for Hexagon's emulator.
            packed = {"quantize": "w4"} if (name, target) == ("distilgpt2", "hexagon") else {}
            out = folder / "out"
            assert_verified(converters.convert(folder / name / "model.onnx", target, out, llm=True, **packed))
            answer = subprocess.check_output([LOWERDECK, "generate", out, "--prompt", *question], text=True).strip()
            check = Report.load(out).verification
            figures = f"{check.outputs[0].max_abs_error:.0e} | {check.outputs[0].top1_agreement:.0%}"
            print(f"| {name} | {target} | {check.engine} | {figures} | {answer} |", flush=True)


def large_model(folder):
    if not (model := folder / "llama_1b/model.onnx").exists():
        decoder(model.parent, external=True, vocabulary=128256, positions=2048, **LLAMA_1B)
    return model


def large(folder, _):
    print_conversions(large_model(folder), folder / "out")


def print_schedule(report, out):
    """The packed weights are those of the HTP's graphs, with their scales in float16."""
    assert report.status == "succeeded", report.errors
    graphs = [
        onnx.load(out / x.compiled_from, load_external_data=False).graph for x in report.qnn.calls[-1].steps[1:-1]
    ]
    sizes = {x.name: math.prod(x.dims) for graph in graphs for x in graph.initializer}
    products = [node for graph in graphs for node in graph.node if node.op_type == "MatMulNBits"]
    weights = sum(sizes[node.input[1]] + 2 * sizes[node.input[2]] for node in products)
    binaries = sum(path.stat().st_size for path in out.glob("*_qnn.bin"))
    print(f"The binaries are {binaries / weights:.3f} times {weights / 1e6:.0f} MB of packed weights.")
    print({stage.name: round(stage.seconds) for stage in report.stages}, report.verification.kl)
    moved = {(call.entry, call.positions): call.dram_bytes for call in report.qnn.calls}
    print("| Positions | A token's DRAM bytes ÷ the weights and the cache | A chunk's ÷ a token's |")
    for positions in sorted({positions for _, positions in moved}):
        token, least = moved["decode", positions], weights + 2 * report.language.cache_elements_per_token * positions
        print(f"| {positions} | {token / least:.3f} | {moved['prefill', positions] / token:.3f} |")


def qnn(folder, _):
    options = {"llm": True, "quantize": "w4", "context_length": 1024, **QNN}
    print_schedule(
        converters.convert(folder / "smollm2_float/model.onnx", "hexagon", folder / "out", **options), folder / "out"
    )


def qnn_large(folder, _):
    report = converters.convert(
        large_model(folder), "hexagon", folder / "out", llm=True, verify=False, context_length=512, **QNN
    )
    print_schedule(report, folder / "out")


def write_gguf(path, layers, hidden, heads, shared_heads, width, inner, vocabulary):
    """Writes a GGUF model with seeded weights and no tokenizer. llama-bench's speed depends on neither."""
    import gguf

    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    of_a_layer = {"attn_q": (heads * width, hidden), "attn_output": (hidden, heads * width)}
    of_a_layer |= {"attn_k": (shared_heads * width, hidden), "attn_v": (shared_heads * width, hidden)}
    of_a_layer |= {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    of_a_layer |= {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    shapes = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in of_a_layer.items()}
    for name, shape in (shapes | {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}).items():
        kind = gguf.GGMLQuantizationType.Q4_0 if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        weights = gguf.quants.quantize(random.standard_normal(shape, np.float32) / 24, kind)
        writer.add_tensor(f"{name}.weight", weights, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_a_second(out):
    """Measures the speed of prefill and of decode. The first round only builds the kernels."""
    language, rates = Report.load(out).language, []
    prompt = list(calls_for([1] * PROMPT, 0, language))
    decoded = [call for n in range(DECODED) for call in calls_for([1], PROMPT + n, language)]
    with open_bundle(out).session() as call:
        for count, calls in [(PROMPT, prompt), (DECODED, decoded)] * 2:
            started = time.perf_counter()
            for entry, inputs in calls:
                call(entry, inputs)
            rates.append(count / (time.perf_counter() - started))
    return rates[2:]


def speed(folder, llama_cpp):
    print("Tokens a second on this CPU, which is no figure for a device.\n\n| Engine | Prompt | Decoding |")
    for target, options in (("adreno", {}), ("adreno", {"storage": "buffer"}), ("stablehlo", {})):
        converters.convert(folder / "smollm2/model.onnx", target, folder / "out", llm=True, verify=False, **options)
        print("| {} {} | {:.0f} | {:.1f} |".format(target, options, *tokens_a_second(folder / "out")), flush=True)
    write_gguf(gguf := folder / "smollm2.gguf", **SMOLLM2)
    command, rates = [llama_cpp / "llama-bench", "-m", gguf, "-o", "json"], []
    for flags in (["-p", PROMPT, "-n", 0], ["-p", 0, "-n", DECODED, "-d", PROMPT]):
        rates += [run["avg_ts"] for run in json.loads(subprocess.check_output([*command, *map(str, flags)]))]
    print("| llama.cpp, Q4_0 | {:.0f} | {:.1f} |".format(*rates))


def main():
    parts = {part.__name__: part for part in (costs, answers, large, speed, qnn, qnn_large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--llama-cpp", type=Path, default=Path("llama/bin"), help="the folder of llama-bench")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.folder, arguments.llama_cpp)


if __name__ == "__main__":
    main()
