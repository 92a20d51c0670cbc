// Each image is sent once, with threshold=0. The slider and the switches then only filter what came back.
// Names are users' text, so they enter the page as textContent and never as HTML.

const find = (selector, within = document) => within.querySelector(selector);
const fromTemplate = (id) => find(id).content.firstElementChild.cloneNode(true);
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

const classes = new Map(); // by name: its colour, its own threshold and its switch
const results = new Set(); // for each image: its file, its figure and, once answered, its line
let model;
let token = sessionStorage.getItem("token");
let threshold = null; // null stands for the model's own, which may differ by class
let queue = Promise.resolve(); // one request at a time, so that a hundred images do not fill the server's queue

async function call(path, options = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer. Is frcnn serve still running?");
  });
  const answer = await response.json().catch(() => null);
  if (response.status === 401) {
    find("#login").hidden = false;
    find("#token").focus();
    throw new Error(token ? "The token is wrong." : "Enter the token of this server.");
  }
  if (!response.ok || !answer) throw new Error(answer?.detail ?? `The server answers ${response.status}.`);
  return answer;
}

function showWarning(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

async function connect(newToken) {
  if (newToken) {
    token = newToken.replace(/[^!-~]/g, ""); // a header holds nothing else, and pasting adds spaces
    sessionStorage.setItem("token", token);
  }
  try {
    model = await call("model");
  } catch (error) {
    showWarning(find("#error"), error.message);
    return;
  }
  showWarning(find("#error"), "");
  find("#login").hidden = true;
  find("main").hidden = false;
  const score = model.validation?.AP50 == null ? "" : `, validation AP50 ${model.validation.AP50.toFixed(3)}`;
  find("#about").textContent = `${model.name}${score}. The server keeps no images.`;
  listClasses();
  show();
}

function listClasses() {
  classes.clear();
  for (const name of model.default_classes) {
    const label = fromTemplate("#class");
    const colour = model.colors[model.classes.indexOf(name)];
    find(".swatch", label).style.background = colour;
    find(".name", label).textContent = name;
    const own = typeof model.threshold === "number" ? model.threshold : (model.threshold[name] ?? 1);
    classes.set(name, { colour, own, label, toggle: find("input", label) });
  }
  find("#classes").replaceChildren(...[...classes.values()].map(({ label }) => label));
}

function add(files) {
  if (!model) return;
  const added = [...files].map((file) => ({ file, figure: fromTemplate("#result"), line: null, isPending: true }));
  for (const result of added) {
    find("b", result.figure).textContent = result.file.name;
    find(".save-image", result.figure).onclick = () => saveImage(result);
    find(".save-json", result.figure).onclick = () => saveJson(result);
    find(".remove", result.figure).onclick = () => remove(result);
    results.add(result);
    queue = queue.then(() => results.has(result) && detect(result));
  }
  find("#results").prepend(...added.map(({ figure }) => figure));
  show();
}

function remove(result) {
  results.delete(result);
  result.figure.remove();
  find("#choose").focus({ preventScroll: true });
  show();
}

async function detect(result) {
  const { file, figure } = result;
  find("figcaption span", figure).textContent = "detecting…";
  try {
    if (file.size > model.limits.bytes) throw new Error(`The file is over the limit of ${model.limits.bytes / 1e6} MB.`);
    const body = await file.arrayBuffer().catch(() => {
      throw new Error("This cannot be read. If it is a folder, choose the images in it.");
    });
    const { preview, ...line } = await call("detect?threshold=0&preview=true", { method: "POST", body });
    Object.assign(find("img", figure), { src: preview, alt: `${file.name}, with boxes around its objects` });
    result.line = { ...line, source: file.name };
    for (const part of figure.querySelectorAll(".picture, button")) part.hidden = false;
    const picture = find(".picture", figure);
    picture.style.maxWidth = `min(${Math.max(line.width, 420)}px, ${(75 * line.width) / line.height}vh)`;
    new ResizeObserver(() => drawOverlay(result)).observe(picture);
  } catch (error) {
    find("figcaption span", figure).textContent = "";
    showWarning(find(".warning", figure), error.message);
  }
  result.isPending = false;
  show();
}

function shown({ line }) {
  return line.detections.filter(({ label, score }) => {
    const { toggle, own } = classes.get(label) ?? {};
    return toggle?.checked && score >= (threshold ?? own);
  });
}

function counts(detections) {
  const byClass = new Map();
  for (const { label } of detections) byClass.set(label, (byClass.get(label) ?? 0) + 1);
  return byClass;
}

function show() {
  const answered = [...results].filter(({ line }) => line);
  answered.forEach(showResult);
  const all = answered.flatMap(shown);
  const totals = counts(all);
  for (const [name, { label }] of classes) find("b", label).textContent = totals.get(name) ?? 0;

  const thresholds = [...classes.values()].map(({ own }) => threshold ?? own);
  const [low, high] = [Math.min(...thresholds), Math.max(...thresholds)];
  find("#threshold").value = high;
  find("#threshold-value").textContent = low === high ? high.toFixed(2) : `${low.toFixed(2)} to ${high.toFixed(2)}`;

  const pending = [...results].filter(({ isPending }) => isPending).length;
  const summary = answered.length ? `${plural(all.length, "object")} in ${plural(answered.length, "image")}` : "";
  find("progress").hidden = !pending;
  find("#status span").textContent = pending ? `Working: ${plural(pending, "image")} to go` : summary;
}

function showResult(result) {
  const detections = shown(result);
  const listed = [...counts(detections)].map(([name, count]) => `${name} ${count}`).join(", ");
  find("figcaption span", result.figure).textContent = listed || "no objects; a lower threshold may find some";
  const warning = `This reaches the model's cap of ${model.max_detections} boxes, so objects may be missing.`;
  showWarning(find(".warning", result.figure), !model.tile && detections.length >= model.max_detections ? warning : "");
  drawOverlay(result);
}

function drawOverlay(result) {
  const canvas = find("canvas", result.figure);
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  drawBoxes(canvas, result, 13 * devicePixelRatio);
}

function drawBoxes(canvas, result, fontSize) {
  const pen = canvas.getContext("2d");
  const scale = canvas.width / result.line.width;
  const detections = shown(result).reverse(); // the best ends on top
  pen.font = `${fontSize}px system-ui, sans-serif`;
  pen.lineWidth = Math.max(1, Math.round(fontSize / 7));
  for (const { label, box } of detections) {
    const [x1, y1, x2, y2] = box.map((value) => value * scale);
    pen.strokeStyle = classes.get(label).colour;
    pen.strokeRect(x1, y1, x2 - x1, y2 - y1);
  }
  for (const { label, score, box } of detections) {
    const { colour } = classes.get(label);
    const text = `${label} ${score.toFixed(2)}`;
    const [width, height] = [pen.measureText(text).width + fontSize / 2, fontSize * 1.3];
    const left = Math.max(0, Math.min(box[0] * scale - pen.lineWidth / 2, canvas.width - width));
    const top = Math.max(0, box[1] * scale - height);
    pen.fillStyle = colour;
    pen.fillRect(left, top, width, height);
    pen.fillStyle = isLight(colour) ? "black" : "white";
    pen.fillText(text, left + fontSize / 4, top + fontSize);
  }
}

function isLight(colour) {
  const [red, green, blue] = colour.match(/\w\w/g).map((digits) => parseInt(digits, 16));
  return 0.299 * red + 0.587 * green + 0.114 * blue > 130;
}

function saveImage(result) {
  const image = find("img", result.figure);
  const [width, height] = [image.naturalWidth, image.naturalHeight];
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").drawImage(image, 0, 0);
  drawBoxes(canvas, result, Math.max(11, Math.sqrt(width * height) / 40));
  canvas.toBlob((blob) => save(blob, result, "-drawn.jpg"), "image/jpeg", 1); // with less, thin lines fade
}

function saveJson(result) {
  const text = JSON.stringify({ ...result.line, detections: shown(result) });
  save(new Blob([`${text}\n`], { type: "application/json" }), result, ".json");
}

function save(blob, { file }, ending) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: file.name.replace(/\.\w+$/, "") + ending }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function setThreshold(value) {
  threshold = value;
  show();
}

// A token in the link's fragment reaches no server's log. It is taken out of the address bar at once.
function connectByLink() {
  const linked = location.hash.match(/^#token=(.+)/)?.[1];
  history.replaceState(null, "", location.pathname);
  connect(linked);
}

find("#choose").onclick = () => find("#files").click();
find("#take").onclick = () => find("#camera").click();
find("#files").onchange = find("#camera").onchange = ({ target }) => {
  add(target.files);
  target.value = ""; // or the same file could not be chosen again
};
find("#threshold").oninput = ({ target }) => setThreshold(target.valueAsNumber);
find("#reset").onclick = () => setThreshold(null);
find("#classes").onchange = show;
find("#login").onsubmit = (event) => {
  event.preventDefault();
  connect(find("#token").value);
};
document.addEventListener("paste", (event) => add(event.clipboardData.files));
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  const { files } = event.dataTransfer;
  showWarning(find("#error"), files.length ? "" : "That is not a file. Save the image first, or copy and paste it.");
  add(files);
});
window.addEventListener("hashchange", connectByLink);
connectByLink();
