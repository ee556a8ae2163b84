// The spec under edit. Fields are addressed by dotted paths, as in the API's errors.

export const isSection = (value) => value?.constructor === Object;
export const getValueAtPath = (document, path) => path.split(".").reduce((section, name) => section?.[name], document);
const mapValues = (object, transform) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, transform(value)]));

const filterByPath = (valueByPath, predicate) =>
  Object.fromEntries(Object.entries(valueByPath).filter(([path]) => predicate(path)));
const isWithin = (path, parentPath) => `${path}.`.startsWith(`${parentPath}.`);

function copyWithValue(section, [name, ...remainingPath], value) {
  const expanded = typeof section === "string" ? { kind: section } : section;
  const copy = Array.isArray(expanded) ? [...expanded] : { ...expanded };
  copy[name] = remainingPath.length ? copyWithValue(copy[name], remainingPath, value) : value;
  const isEmpty = copy[name] === undefined || (isSection(copy[name]) && !Object.keys(copy[name]).length);
  if (isEmpty && !Array.isArray(copy)) delete copy[name];
  return copy;
}

/** An input's text cannot be parsed. `field` is where the error is shown; the default is the input's path. */
export class InputParseError extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

/** Dispatches `change` after every edit, preceded by `replace` if the inputs must be rebuilt. */
export class SpecDraft extends EventTarget {
  /**
   * `unparsedInputs` maps a path to `{ rawValue, fieldError, edits }`. The text editor's path is "".
   * `inactiveValues` maps a path to a `[choice, { value, unparsedInputs }]` for each choice that `switchChoice` left.
   * `examplePaths` lists the fields that still have the new form's example value.
   */
  constructor({ spec, unparsedInputs = {}, inactiveValues = {}, examplePaths = [] }) {
    super();
    Object.assign(this, { spec, unparsedInputs, inactiveValues, examplePaths });
  }

  /** Restore a draft from the output of `toJSON`. */
  static fromJSON({ unread = {}, ...fields }) {
    const unparsedInputs = mapValues(unread, ({ typed: rawValue, fault: { field, cause: message }, edits }) => ({
      rawValue,
      fieldError: { field, message },
      edits,
    }));
    return new SpecDraft({ ...fields, unparsedInputs });
  }

  /** Return the draft in its sessionStorage format, whose keys must not change. */
  toJSON() {
    const unread = mapValues(this.unparsedInputs, ({ rawValue, fieldError: { field, message }, edits }) => ({
      typed: rawValue,
      fault: { field, cause: message },
      edits,
    }));
    return { spec: this.spec, unread, inactiveValues: this.inactiveValues, examplePaths: this.examplePaths };
  }

  get parseErrors() {
    return Object.values(this.unparsedInputs).map(({ fieldError }) => fieldError);
  }

  getValue(path) {
    return getValueAtPath(this.spec, path);
  }

  /** Set the field at `path`. `undefined` removes it, so that its default applies. */
  setValue(path, value) {
    this.spec = copyWithValue(this.spec, path.split("."), value);
    this.unparsedInputs = filterByPath(this.unparsedInputs, (other) => !isWithin(other, path));
    this.inactiveValues = filterByPath(this.inactiveValues, (other) => other === path || !isWithin(other, path));
    this.examplePaths = this.examplePaths.filter((other) => other !== path);
    this.unparsedInputs[""]?.edits.push([path, value]);
    this.#dispatchEvents("change");
  }

  /** Remove item `index` of the list at `path`. The other items retain their unparsed inputs and inactive values. */
  removeItem(path, index) {
    const items = this.getValue(path).toSpliced(index, 1);
    const shiftPath = (other) => {
      if (!other.startsWith(`${path}.`)) return other;
      const [position, ...names] = other.slice(path.length + 1).split(".");
      return [path, Number(position) > index ? position - 1 : position, ...names].join(".");
    };
    const shiftEntries = (valueByPath, shiftValue) =>
      Object.fromEntries(
        Object.entries(valueByPath)
          .filter(([other]) => other.startsWith(`${path}.`) && !isWithin(other, `${path}.${index}`))
          .map(([other, value]) => [shiftPath(other), shiftValue(value)]),
      );
    const shiftInputs = (inputs) =>
      shiftEntries(inputs, (input) => ({
        ...input,
        fieldError: { ...input.fieldError, field: shiftPath(input.fieldError.field) },
      }));
    const unparsedInputs = shiftInputs(this.unparsedInputs);
    const inactiveValues = shiftEntries(this.inactiveValues, (contents) =>
      contents.map(([choice, content]) => [
        choice,
        { ...content, unparsedInputs: shiftInputs(content.unparsedInputs) },
      ]),
    );
    this.setValue(path, items.length ? items : undefined);
    Object.assign(this.unparsedInputs, unparsedInputs);
    Object.assign(this.inactiveValues, inactiveValues);
    this.#dispatchEvents("change");
  }

  /** Retain the field's content for `oldChoice`, and restore that of `newChoice`, or else set `initialValue`. */
  switchChoice(path, oldChoice, newChoice, initialValue) {
    const content = {
      value: this.getValue(path),
      unparsedInputs: filterByPath(this.unparsedInputs, (other) => isWithin(other, path)),
    };
    const contents = new Map(this.inactiveValues[path]).set(oldChoice, content);
    const { value, unparsedInputs } = contents.get(newChoice) ?? { value: initialValue };
    this.inactiveValues[path] = [...contents];
    this.setValue(path, value);
    Object.assign(this.unparsedInputs, unparsedInputs);
    this.#dispatchEvents("change");
  }

  /** Set the field at `path` to `parse(rawValue)`, or retain `rawValue` if that throws `InputParseError`. */
  setRawValue(path, rawValue, parse) {
    try {
      this.setValue(path, parse(rawValue));
    } catch (error) {
      if (!(error instanceof InputParseError)) throw error;
      this.setUnparsedInput(path, rawValue, error);
    }
  }

  setUnparsedInput(path, rawValue, { message, field = path }) {
    this.unparsedInputs[path] = {
      rawValue,
      fieldError: { field, message },
      edits: this.unparsedInputs[path]?.edits ?? [],
    };
    this.#dispatchEvents("change");
  }

  /** Replace the spec with the text editor's, and reapply the edits made while that text was unparsed. */
  replaceSpec(spec) {
    const edits = this.unparsedInputs[""]?.edits ?? [];
    this.spec = edits.reduce(
      (edited, [path, value]) => copyWithValue(edited, path.split("."), value ?? undefined),
      spec,
    );
    this.unparsedInputs = {};
    this.examplePaths = [];
    this.rebuildInputs();
  }

  rebuildInputs() {
    this.#dispatchEvents("replace", "change");
  }

  #dispatchEvents(...events) {
    for (const event of events) this.dispatchEvent(new Event(event));
  }
}
