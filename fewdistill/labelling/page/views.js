"use strict";
// Drawing. Users' names reach the page only as text nodes and attributes.

const $ = (id) => document.getElementById(id);
const drawn = new Map();

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const percent = (share) => `${Math.round(100 * share)}%`;
const address = (picture, size) => `pictures/${picture.id}/${size}`;
const thumbnail = (picture) => make("img", { src: address(picture, "small"), alt: picture.name });

// Drawing only what has changed keeps the focus where it is.
function draw(id, content, children) {
  if (drawn.get(id) === JSON.stringify(content)) return;
  drawn.set(id, JSON.stringify(content));
  const focused = [...$(id).querySelectorAll("button")].indexOf(document.activeElement);
  $(id).replaceChildren(...children());
  if (focused >= 0) $(id).querySelectorAll("button")[focused]?.focus();
}

const button = (text, onclick) => make("button", { onclick }, text);
const lookButton = (picture) => make("button", { className: "look", ariaLabel: "Zoom", onclick: () => look(picture) }, "+");
const stillReading = () => `The model is still ${state.waiting ? "reading the pictures" : "learning your labels"}.`;

function render() {
  $("trouble").textContent = isGone
    ? `The server has gone. ${refusal} Every label that was shown as saved is in the file. Run the command again, and open its new address.`
    : refusal || remark || state?.trouble;
  $("trouble").hidden = !$("trouble").textContent;
  $("saved").className = isGone || refusal ? "failed" : "";
  $("saved").textContent = isGone ? "Not connected" : refusal ? "Not saved" : unsaved || digits ? "Saving…" : "All saved";
  if (!state) return;
  for (const tabButton of document.querySelectorAll("nav button")) {
    tabButton.toggleAttribute("aria-current", tabButton.dataset.view === view);
    $(tabButton.dataset.view).hidden = tabButton.dataset.view !== view;
  }
  $("waiting").textContent = state.waiting ? `The model has yet to see ${state.waiting.toLocaleString()} pictures.` : "";
  $("doubts").textContent = state.doubted.length ? `(${state.doubted.length})` : "";
  $("undo").disabled = !state.can_undo;
  [renderLabel, renderClasses, renderAccuracy, renderSure, renderCheck, renderFinish].forEach((part) => part());
}

function renderLabel() {
  current ??= state.queue.find(({ id }) => !leaving.has(id)) ?? null;
  if ($("picture").dataset.id !== `${current?.id}`) {
    const source = current ? { src: address(current, "medium"), alt: current.name } : { hidden: true };
    $("picture").replaceWith(make("img", { id: "picture", onclick: () => look(current), ...source }));
    $("picture").dataset.id = current?.id;
  }
  const skipped = state.skipped ? ` ${state.skipped} were skipped, and come back when you run the command again.` : "";
  $("nothing").textContent = current || state.queue.length ? "" : `No picture is left.${skipped}`;
  const hint = state.classes.length ? "" : "Type what this is, and press Enter. ";
  $("name").textContent = current ? hint + current.name + (current.label ? `, now ${current.label}` : "") : "";
  $("accept").hidden = !proposal();
  const sureness = current?.confidence && !state.is_several ? `, ${percent(current.confidence)} ` : " ";
  $("accept").replaceChildren(`${state.is_several ? "Save " : ""}${proposal()}${sureness}`, make("kbd", {}, "Enter"));
  const recent = state.recent.map(({ id, name, label }) => ({ id, name, label }));
  draw("recent", recent, () =>
    recent.map((picture) =>
      make("button", { onclick: () => reopen(picture.id), title: "Label it again" }, thumbnail(picture), picture.label || "skipped"),
    ),
  );
}

function renderClasses() {
  const classes = offered();
  const ticks = state.is_several && view === "label" ? [...ticksNow()] : [];
  const chosen = $("find").value.trim() ? [classes[highlighted]?.name] : view === "sure" ? [grid.label] : ticks;
  draw("classes", [classes, chosen, ticks], () =>
    classes.map(({ name, key, labels, guesses, isNew }) => {
      const count = ticks.includes(`?${name}`) ? "unknown" : isNew ? "new class" : `${labels}${guesses ? ` + ${guesses}` : ""}`;
      const parts = [make("kbd", {}, key ?? ""), make("span", {}, name), make("span", { className: "note" }, count)];
      const className = chosen.includes(name) ? "pick chosen" : "pick";
      const renaming = { onclick: () => rename(name), title: "Rename or merge", ariaLabel: `Rename ${name}`, hidden: !!isNew };
      return make("li", {}, make("button", { className, title: name, onclick: () => pick(name) }, ...parts), make("button", renaming, "✎"));
    }),
  );
}

function renderAccuracy() {
  const { accuracy, history } = state;
  $("history").toggleAttribute("hidden", history.length < 2);
  if (!accuracy) {
    $("accuracy").textContent = "";
    $("accuracy-note").textContent = "The accuracy appears after about twenty labels.";
    return;
  }
  const [share, low, high] = accuracy.share;
  $("accuracy").replaceChildren(make("b", {}, percent(share)), state.is_several ? " mean average precision" : ` right of ${accuracy.images}`);
  const [first] = history[0] ?? [0];
  const points = history.map(([count, value]) => `${(100 * (count - first)) / (accuracy.images - first || 1)},${29 - 28 * value}`);
  document.querySelector("polyline").setAttribute("points", points.join(" "));
  $("accuracy-note").textContent =
    `For the whole folder, expect ${percent(low)} to ${percent(high)} (a 95% interval). That is on ${accuracy.images} of your labels, each held out in turn.` +
    (accuracy.has_picked ? " One picture in four comes at random. The others are picked for being hard, and do not count." : "");
}

function renderSure() {
  const { label, pictures, isReady } = grid;
  const isTicked = pictures.map(({ id }) => !leftOut.has(id));
  $("accept-all").hidden = !pictures.length;
  $("accept-all").disabled = !isReady;
  $("accept-all").replaceChildren(`Accept ${isTicked.filter(Boolean).length} as ${state.is_several ? "guessed" : label} `, make("kbd", {}, "Enter"));
  const none = `The model has no sure guesses${label ? ` for ${label}` : ""}. Choose another class, or label more.`;
  $("sure-note").textContent = pictures.length
    ? "Click any that is wrong to leave it out. These are saved as accepted guesses, and never score the model."
    : state.is_reading || unsaved
      ? stillReading()
      : none;
  const toggle = (id) => (leftOut.delete(id) || leftOut.add(id), render());
  draw("guesses", [pictures, isTicked], () =>
    pictures.map((picture, at) => {
      const tick = { className: "tick", ariaPressed: `${isTicked[at]}`, onclick: () => toggle(picture.id) };
      return make("figure", {}, make("button", tick, thumbnail(picture)), state.is_several ? picture.guess : "", lookButton(picture));
    }),
  );
}

function renderCheck() {
  const none = state.is_reading ? stillReading() : "No label looks wrong.";
  $("check-note").textContent = state.doubted.length ? "A model that never saw these labels prefers another class. Some are only hard." : none;
  // A card stays in its place until it is dealt with, so that a new fit moves none under the pointer.
  const places = new Map([...$("doubted").children].map((card, at) => [Number(card.dataset.id), at]));
  const doubted = state.doubted.toSorted((first, second) => (places.get(first.id) ?? 1e6) - (places.get(second.id) ?? 1e6));
  draw("doubted", doubted, () =>
    doubted.map((picture) => {
      const { id, name, label, guess } = picture;
      const choices = [
        button(`Make it ${guess}`, () => save("labels", { changes: [{ row: id, name: guess, seen: label }] })),
        button("Keep", () => save("keep", { row: id, seen: label })),
        button("Other", () => reopen(id)),
      ];
      const words = [make("div", {}, "Labelled ", make("b", {}, label)), make("div", { className: "note" }, name)];
      const card = make("figure", {}, thumbnail(picture), make("figcaption", {}, ...words, ...choices.flatMap((choice) => [choice, " "])), lookButton(picture));
      card.dataset.id = id;
      return card;
    }),
  );
}

function renderFinish() {
  const [labels, guesses] = state.totals.map((count) => count.toLocaleString());
  const where = state.command ? `The file is ${state.file}.` : "Nothing has been labelled or changed here yet.";
  $("summary").textContent = `Of ${state.pictures.toLocaleString()} pictures, ${labels} have a label and ${guesses} an accepted guess. ${where}`;
  $("training").hidden = !state.command;
  $("inspection").hidden = state.is_several;
  $("good").textContent = `--good ${state.good ?? "CLASS"}`;
  draw("command", state.command, () => [state.command]);
  draw("unreadable", state.unreadable, () => state.unreadable.map((cause) => make("li", {}, `Cannot be read: ${cause}`)));
}
