// Reads what was dropped, and tells a model's files from its samples by their names.

export const MODEL_SUFFIX = /\.(onnx|mlir|mlirbc|stablehlo|tflite|lite|tosa)$/i;
const SAMPLE_SUFFIX = /\.(jpe?g|png|hei[cf]|avif|webp|bmp|gif|tiff?|ppm|wav|np[yz]|txt)$/i;
export const ARCHIVE_SUFFIX = /\.(zip|tar|tgz|tar\.\w+)$/i;
const COMPANION_SUFFIX = /[._]data(_\d+)?$|\.(bin|weights?|json|jinja|model|txt)$/i; // External weights, a tokenizer or a configuration.
const EXPORTED_TEXT = /^(merges|vocab|tokens|readme|license|notice|requirements)\.txt$/i;
const CLASS_NAMES = "labels.txt";

const droppedPaths = new WeakMap(); // Only the files of a chosen folder know their own paths.

export const pathOf = (file) => droppedPaths.get(file) ?? (file.webkitRelativePath || file.name);
export const isHidden = (file) => pathOf(file).includes("/.");
export const isModel = (file) => MODEL_SUFFIX.test(file.name);
export const isSample = (file) => SAMPLE_SUFFIX.test(file.name) && !EXPORTED_TEXT.test(file.name);
export const isLoose = (file) => pathOf(file) === file.name;
const topOf = (file) => pathOf(file).split("/")[0];

// Returns the name of the folder that holds all the files, or null if there is none.
export const folderOf = (files) => (files.every((file) => !isLoose(file) && topOf(file) === topOf(files[0])) ? topOf(files[0]) : null);

async function filesIn(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    droppedPaths.set(file, entry.fullPath.slice(1));
    return [file];
  }
  const [reader, entries] = [entry.createReader(), []];
  const readSome = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let some = await readSome(); some.length > 0; some = await readSome()) entries.push(...some);
  return (await Promise.all(entries.filter(({ name }) => !name.startsWith(".")).map(filesIn))).flat();
}

export async function droppedFiles({ items }) {
  const read = (item) => (item.webkitGetAsEntry()?.isDirectory ? filesIn(item.webkitGetAsEntry()) : item.getAsFile());
  return (await Promise.all([...items].filter((item) => item.kind === "file").map(read))).flat();
}

// Returns the model's files and the samples. A folder goes to one side as a whole.
// What lies in an export's folder is never taken for samples, since it may be a model card's pictures: it is `unused`.
export function splitModelAndSamples(files) {
  const hasModel = files.some(isModel);
  function areSamples(group) {
    if (isLoose(group[0]) && hasModel && ARCHIVE_SUFFIX.test(group[0].name)) return true;
    return !group.some(isModel) && group.some(isSample) && !group.some((file) => file.name === "config.json");
  }
  const groups = [...Map.groupBy(files, topOf).values()];
  const [samples, model] = [groups.filter(areSamples).flat(), groups.filter((group) => !areSamples(group)).flat()];
  if (samples.every((file) => file.name === CLASS_NAMES)) model.push(...samples.splice(0));
  return { model, samples, unused: model.filter((file) => isSample(file) && file.name !== CLASS_NAMES && !isHidden(file)) };
}

// True for files that only make sense beside a model. Weights that have a file each may have any names.
export function areCompanions(files) {
  return files.every(isLoose) && !files.some(isModel) && (files.length > 1 || COMPANION_SUFFIX.test(files[0].name));
}

// Returns a model's files with further ones beside it, which replace those of the same path.
export function withCompanions(files, companions) {
  const model = files.find(isModel);
  const folder = pathOf(model).slice(0, -model.name.length);
  for (const file of companions) droppedPaths.set(file, folder + file.name);
  return [...new Map([...files, ...companions].map((file) => [pathOf(file), file])).values()];
}
