// Controls that choose and upload files.

import { formData, upload } from "../api.js";
import { bytes } from "../format.js";
import { notice } from "../notices.js";
import { html, useEffect, useRef, useState } from "../view.js";
import { Link } from "../widgets.js";
import { droppedFiles } from "./files.js";

// Sends a file as the form field `field`. A later file cancels an upload in progress.
export function useUpload(path, field, onStored) {
  const [sending, setSending] = useState(null);
  const latest = useRef();
  const stop = () => latest.current?.abort();
  useEffect(() => stop, []);

  async function send(file) {
    stop();
    const mine = new AbortController();
    latest.current = mine;
    const onProgress = (share) => setSending({ file, share });
    notice.set(null);
    onProgress(0);
    try {
      onStored(await upload(path, formData({ [field]: file }), { onProgress, signal: mine.signal }), file);
    } catch (error) {
      if (!mine.signal.aborted) notice.set({ text: `${file.name} was not uploaded. ${error.message}`, isError: true });
    }
    if (latest.current === mine) setSending(null);
  }

  const progress = sending && html`
    <p class="faint">Uploading ${sending.file.name} (${bytes(sending.file.size)}) <${Link} onClick=${stop}>Stop<//></p>
    <progress value=${sending.share} aria-label=${`Upload of ${sending.file.name}`} />`;
  return { send, stop, progress };
}

export function FileInput({ onFiles, ...attributes }) {
  function onChange({ target }) {
    const files = [...target.files];
    target.value = ""; // Otherwise choosing the same file again fires no event, though it may have changed.
    if (files.length) onFiles(files);
  }
  return html`<input type="file" onChange=${onChange} ...${attributes} />`;
}

export function DropZone({ onFiles, children }) {
  const [isOver, setOver] = useState(false);

  function onDragOver(event) {
    event.preventDefault();
    setOver(true);
  }

  async function onDrop(event) {
    event.preventDefault();
    setOver(false);
    try {
      const files = await droppedFiles(event.dataTransfer);
      if (files.length) onFiles(files);
    } catch (error) {
      notice.set({ text: `What you dropped can't be read. ${error.message}`, isError: true });
    }
  }

  return html`
    <label class="drop ${isOver ? "over" : ""}" onDragOver=${onDragOver} onDragLeave=${() => setOver(false)} onDrop=${onDrop}>
      ${children}
      <${FileInput} multiple onFiles=${onFiles} />
    </label>`;
}
