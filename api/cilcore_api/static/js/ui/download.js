// Saves API responses as files.

import { sendRequest } from "../api.js";
import { h } from "../dom.js";

export function saveBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

export async function downloadFile(path, query) {
  const response = await sendRequest(path, { query });
  const [, fileName] = response.headers.get("Content-Disposition").match(/filename="(.*)"/);
  saveBlob(await response.blob(), fileName);
}
