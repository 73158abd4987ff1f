// The settings form. Its controls are generated from the parameters of POST /v1/dehaze in the OpenAPI schema.

const form = document.getElementById("settings");
const modelSelect = document.getElementById("model");

const SLIDER_STEP_COUNT = 40;

/** Sliders are always visible. The other controls are under "More options". */
export function buildControls(parameters) {
  const fields = parameters.filter(({ name }) => name !== modelSelect.name).map(buildField);
  const hasSlider = (field) => field.querySelector("[type=range]");
  document.getElementById("sliders").replaceChildren(...fields.filter(hasSlider));
  document.getElementById("other-options").replaceChildren(...fields.filter((field) => !hasSlider(field)));
}

/** Keeps the selection if the server still offers that model. */
export function setModelNames(names) {
  const selectedName = modelSelect.value;
  if (String(names) === String([...modelSelect.options].map((option) => option.value))) return;
  modelSelect.replaceChildren(...names.map((name) => new Option(name, name, false, name === selectedName)));
}

/** Empty controls are omitted, so that the server's defaults apply. */
export function readQuery() {
  const controls = [...form.querySelectorAll("input, select")];
  const entries = controls.map((control) => [control.name, control.type === "checkbox" ? control.checked : control.value]);
  return Object.fromEntries(entries.filter(([, value]) => value !== ""));
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function buildField({ name, description = "", schema }) {
  // An optional parameter's type and range are in the first branch of anyOf.
  const control = Object.assign(buildControl({ ...schema, ...schema.anyOf?.[0] }), { name, id: `option-${name}` });
  const label = createElement("label", { htmlFor: control.id }, schema.title);
  const field = createElement("div", { className: "field", title: description }, label, control);
  if (control.type === "range") {
    const output = createElement("output", { value: control.valueAsNumber.toFixed(2) });
    control.addEventListener("input", () => (output.value = control.valueAsNumber.toFixed(2)));
    label.after(output);
  }
  return field;
}

function buildControl({ type, examples, enum: choices = examples, minimum: min = "", maximum: max = "", default: value }) {
  if (type === "boolean") return createElement("input", { type: "checkbox", checked: value });
  if (choices) {
    const options = choices.map((choice) => new Option(choice, choice));
    return createElement("select", {}, new Option("default", ""), ...options);
  }
  if (type === "number" && min !== "" && max !== "" && typeof value === "number") {
    return createElement("input", { type: "range", min, max, step: (max - min) / SLIDER_STEP_COUNT, value });
  }
  const numeric = { type: "number", min, max, step: type === "integer" ? 1 : "any" };
  return createElement("input", { placeholder: value ?? "default", ...(["integer", "number"].includes(type) && numeric) });
}
