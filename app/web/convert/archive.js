// Packs a model and its external weights into one tar. No file is read: the upload streams them.

const BLOCK = 512;
const MODEL_SUFFIX = /\.(onnx|mlir|mlirbc|stablehlo|tflite|lite|tosa)$/i;
const encoder = new TextEncoder();

// A GNU tar header. Each field is at its byte offset.
function header(kind, size) {
  const block = new Uint8Array(BLOCK);
  const put = (offset, text) => block.set(encoder.encode(text), offset);
  put(0, "file");
  put(100, "0000644");
  block[124] = 0x80; // The size is binary, since the octal form ends at 8 GB.
  new DataView(block.buffer).setBigUint64(128, BigInt(size));
  put(148, "        "); // The checksum counts its own field as spaces.
  put(156, kind);
  put(257, "ustar  ");
  put(148, `${block.reduce((sum, byte) => sum + byte).toString(8).padStart(6, "0")}\0`);
  return block;
}

function entry(kind, blob) {
  return [header(kind, blob.size), blob, new Uint8Array((BLOCK - (blob.size % BLOCK)) % BLOCK)];
}

export function packed(files) {
  if (files.length === 1) return files[0];
  const sorted = files.toSorted((a, b) => (a.name < b.name ? -1 : 1)); // The same files then give the same digest.
  // An "L" entry names the file after it, at any length.
  const parts = sorted.flatMap((file) => [...entry("L", new Blob([file.name, "\0"])), ...entry("0", file)]);
  const model = sorted.find((file) => MODEL_SUFFIX.test(file.name)) ?? sorted[0];
  return new File([...parts, new Uint8Array(2 * BLOCK)], `${model.name}.tar`);
}

export const wasPacked = (name) => name.endsWith(".tar") && MODEL_SUFFIX.test(name.slice(0, -".tar".length));
