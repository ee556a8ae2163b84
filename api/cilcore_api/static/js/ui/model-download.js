// Downloads of a run's model, or the reason why there is none. The API decides which files exist.

import { getRunPath } from "../api.js";
import { h } from "../dom.js";
import { renderActionButton } from "./controls.js";
import { downloadFile } from "./download.js";
import { renderPanel } from "./panel.js";
import { formatSentence, renderInlineCode } from "./states.js";

const renderText = (text) => h("p.muted.small", renderInlineCode(text));

function renderModelFiles(runId, isDomainStudy, availability) {
  const { obstacle, resume_obstacle, has_exemplars, file_name, resumable_file_name } = availability;
  if (obstacle) return renderText(formatSentence(obstacle));
  const renderDownload = (label, resumable) =>
    h(
      "div",
      renderActionButton(label, () => downloadFile(getRunPath(runId, "model"), { resumable })),
    );
  const renderCommand = (command) => h("pre.code", { tabIndex: 0 }, command);
  const predictUsage = [
    renderText("It has the weights, class names and preprocessing, and no training image. To classify images:"),
    renderCommand(`cil predict ${file_name} IMAGES`),
  ];
  const learnUsage = [
    renderText(`To add ${isDomainStudy ? "a domain" : "classes"}, from a directory with a subdirectory per class:`),
    renderCommand(`cil learn ${has_exemplars ? resumable_file_name : file_name} NEW -o next.safetensors`),
  ];
  const resumableDownload = has_exemplars && [
    renderDownload("Download the resumable file", true),
    renderText("It also has the exemplars, which are training images."),
  ];
  return h(
    ".two-columns",
    h(".stack", renderDownload("Download the model", false), predictUsage),
    h(
      ".stack",
      resume_obstacle
        ? renderText(`It cannot learn more ${isDomainStudy ? "domains" : "classes"}: ${resume_obstacle}.`)
        : [resumableDownload, learnUsage],
    ),
  );
}

export const renderModelPanel = (view, runId, isDomainStudy) =>
  renderPanel(view, {
    title: "Model",
    load: () => view.loadCached(getRunPath(runId, "model", "availability")),
    render: (availability) => renderModelFiles(runId, isDomainStudy, availability),
    skipUnchanged: true,
  });
