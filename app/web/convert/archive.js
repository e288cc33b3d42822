// Packs a model and its external weights, or samples, into one tar. No file is read: the upload streams them.

import { folderOf, isHidden, isLoose, isModel, isSample, MODEL_SUFFIX, pathOf } from "./files.js";

const OTHER_WEIGHTS = /\.(safetensors|gguf|h5|msgpack|pt|pth)$|^pytorch_model.*\.bin$/i;
const BLOCK = 512;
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

function tar(files, name) {
  const sorted = files.toSorted((a, b) => (pathOf(a) < pathOf(b) ? -1 : 1)); // The same files then give the same digest.
  // An "L" entry names the file after it, at any length.
  const parts = sorted.flatMap((file) => [...entry("L", new Blob([pathOf(file), "\0"])), ...entry("0", file)]);
  return new File([...parts, new Uint8Array(2 * BLOCK)], `${name}.tar`);
}

// A folder's hidden files and its weights for other frameworks are not sent.
function packedFolder(files, folder) {
  const isUsed = (file) => !OTHER_WEIGHTS.test(file.name) && !isHidden(file);
  // Without a model, the names are enough for the server to say what the folder is.
  return tar(files.some(isModel) ? files.filter(isUsed) : files.map((file) => new File([], file.name)), folder);
}

export function packedModel(files) {
  const folder = folderOf(files);
  if (folder) return packedFolder(files, folder);
  const names = files.map((file) => file.name).sort();
  return files.length === 1 ? files[0] : tar(files, names.find((name) => MODEL_SUFFIX.test(name)) ?? names[0]);
}

// Of a folder, only the photographs, sounds, texts and arrays are sent.
export function packedSamples(files) {
  const folder = folderOf(files);
  if (!folder && files.length === 1) return files[0];
  return tar(files.filter((file) => isLoose(file) || (isSample(file) && !isHidden(file))), folder ?? "samples");
}

export const wasPacked = (name) => name.endsWith(".tar") && MODEL_SUFFIX.test(name.slice(0, -".tar".length));
