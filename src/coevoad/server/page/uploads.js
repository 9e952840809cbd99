// Uploads dropped or selected files and directories, with one request for each file.

import { postForm } from "./api.js";
import { getElement, showAlert } from "./dom.js";

const SYSTEM_FILE_PATTERN = /(^|\/)(\.|__MACOSX\/|thumbs\.db$|desktop\.ini$)/i;
const MAX_LISTED_MESSAGES = 5;

// Returns [relativePath, File] for `entry`, or for each file under it.
async function listFilesRecursively(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((resolve, reject) => entry.file(resolve, reject))]];
  const reader = entry.createReader();
  const files = [];
  // readEntries returns a directory's entries in batches, and then an empty array.
  for (let batch; (batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
    for (const child of batch) files.push(...(await listFilesRecursively(child)));
  }
  return files;
}

function listDroppedFiles(dataTransfer) {
  const items = [...dataTransfer.items].filter((item) => item.kind === "file");
  const filesByItem = items.map((item) => (item.webkitGetAsEntry() ? listFilesRecursively(item.webkitGetAsEntry()) : [[item.getAsFile().name, item.getAsFile()]]));
  return Promise.all(filesByItem).then((files) => files.flat());
}

const formatMessages = (title, messages) => (messages.length ? [`${title}: ${messages.length}`, ...messages.slice(0, MAX_LISTED_MESSAGES)] : []);

async function uploadFiles(files, onProgress) {
  const userFiles = files.filter(([path]) => !SYSTEM_FILE_PATTERN.test(path)).toSorted(([a], [b]) => a.localeCompare(b));
  const errors = [];
  const warnings = [];
  for (const [index, [path, file]] of userFiles.entries()) {
    const form = new FormData();
    form.append("file", file);
    form.append("path", path);
    await postForm("teach/examples", form).then(
      ({ warning }) => warning && warnings.push(`${path}: ${warning}`),
      (error) => errors.push(`${path}: ${error.message}`));
    await onProgress(index + 1 < userFiles.length ? `Adding ${index + 2} of ${userFiles.length}…` : "").catch(() => {});
  }
  const lines = [...formatMessages("Not added", errors), ...formatMessages("Already in the project with another label", warnings)];
  if (lines.length) showAlert(lines.join("\n"));
}

// `onProgress` receives a status text, which is empty after the last file. The returned function waits for all uploads.
export function registerUploadHandlers(onProgress) {
  let uploadQueue = Promise.resolve();

  // `files` may be a promise, so that a dropped directory counts as pending while it is listed.
  function enqueueFiles(files) {
    uploadQueue = uploadQueue.then(async () => uploadFiles(await files, onProgress)).catch((error) => showAlert(error.message));
  }

  const [fileInput, directoryInput] = ["file-input", "directory-input"].map(getElement);
  for (const input of [fileInput, directoryInput]) {
    input.onchange = () => {
      enqueueFiles([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
      input.value = "";
    };
  }
  getElement("add-files").onclick = getElement("empty").onclick = () => fileInput.click();
  getElement("add-directory").onclick = () => directoryInput.click();
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    location.hash = "teach";
    enqueueFiles(listDroppedFiles(event.dataTransfer));
  };
  return () => uploadQueue;
}
