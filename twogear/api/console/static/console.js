// Keeps pages live, and sends forms without leaving them. The server writes all markup; this adds only text.

const POLL_MS = 2000;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

class Refusal extends Error {}

async function ask(address, options = {}) {
  const response = await fetch(address, { ...options, headers: { "X-Requested-With": "fetch" } });
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type")?.includes("json");
  throw new Refusal(isJson ? (await response.json()).error.message : await response.text());
}

// Times

const FORMS = {
  clock: new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" }),
  date: new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" }),
};

function timeLeft(ms) {
  const seconds = Math.floor(ms / 1000), minutes = Math.floor(seconds / 60), hours = Math.floor(minutes / 60);
  if (ms <= 0) return "Expired";
  if (hours >= 48) return `${Math.floor(hours / 24)} days left`;
  if (hours) return `${hours} h ${minutes % 60} min left`;
  return minutes ? `${minutes} min ${seconds % 60} s left` : `${seconds} s left`;
}

function showTimes() {
  for (const time of all("time[data-form]")) {
    time.textContent = FORMS[time.dataset.form].format(new Date(time.dateTime));
    delete time.dataset.form;
  }
  for (const clock of all("[data-ms-left]")) {
    // Counted from the server's figure, since this machine's clock may be wrong.
    clock.dataset.until ??= Date.now() + Number(clock.dataset.msLeft);
    const left = clock.dataset.until - Date.now();
    clock.textContent = timeLeft(left);
    clock.classList.toggle("bad", left < 15 * 60_000);
  }
}

// Inbox

function markDecided(card, outcome) {
  if (!card || card.classList.contains("decided")) return;
  card.classList.add("decided");
  one(".outcome", card).textContent = outcome;
  for (const control of all("button, select", card)) control.disabled = true;
}

async function refreshInbox() {
  const list = one("#cards");
  const address = new URL(list?.dataset.changes ?? "/inbox/changes", location.href);
  for (const card of all(".card:not(.decided)")) address.searchParams.append("shown", card.id);
  const { waiting, decided, cards } = await (await ask(address)).json();
  const tally = one("#waiting");
  tally.textContent = tally.dataset.count = waiting;
  if (!list) return;
  document.title = `${waiting ? `(${waiting}) ` : ""}Inbox · Twogear`;
  for (const [id, outcome] of Object.entries(decided)) {
    const card = document.getElementById(id);
    if (card && !one("[aria-busy]", card)) markDecided(card, outcome);
  }
  // New cards only ever go at the end, and old ones stay until the reader hides them.
  list.append(...all(".card", parse(cards)).filter((card) => !document.getElementById(card.id)));
}

async function showFieldsOf(select) {
  const form = select.form, tool = select.value;
  one("[data-fields]", form).replaceChildren();
  const response = await ask(`${form.getAttribute("action")}?${new URLSearchParams({ tool })}`);
  const fields = one("[data-fields]", parse(await response.text()));
  if (fields && select.value === tool) one("[data-fields]", form).replaceWith(fields);
}

function moveAmongCards(step) {
  const cards = all(".card"), here = cards.indexOf(document.activeElement.closest(".card"));
  const ahead = step > 0 ? cards.slice(here + 1) : cards.slice(0, Math.max(here, 0)).reverse();
  ahead.find((card) => !card.classList.contains("decided"))?.focus();
}

// Job

async function refreshJob() {
  const address = one("[data-poll]")?.dataset.poll;
  if (!address) return;
  const response = await ask(address);
  if (response.status === 204) return;
  const page = parse(await response.text());
  for (const part of all("[data-live]")) {
    const fresh = page.getElementById(part.id);
    // A form that is still on offer stays as the reader left it.
    if (!(one("form", part) && one("form", fresh))) part.replaceWith(fresh);
  }
}

// Review

const currentDecision = () => one(".decision:not([hidden])");

function showDecision(step) {
  const decisions = all(".decision");
  const next = decisions[decisions.indexOf(currentDecision()) + step];
  if (!next) return;
  for (const decision of decisions) decision.hidden = decision !== next;
  (one(".draw button", next) ?? next).focus();
}

function labelled(form, { tool }) {
  const total = one("#labels");
  if (!form.dataset.labelled) total.textContent = Number(total.textContent) + 1;
  form.dataset.labelled = "yes";
  for (const choice of all(".choices button", form)) choice.ariaPressed = choice.value === (tool ?? "");
  one("#last-label").textContent = `Last label: ${tool ?? "no tool"}`;
  showDecision(1);
}

function labelByKey(event, decision) {
  if (event.key === "t") return one("[name=other]", decision)?.focus();
  const selector = event.key === "Enter" ? "[data-suggested]" : `[data-key="${CSS.escape(event.key)}"]`;
  one(selector, decision)?.click();
}

// Forms

async function reporting(form, work) {
  const problem = one(".problem", form);
  problem.textContent = "";
  try {
    await work();
  } catch (error) {
    problem.textContent =
      error instanceof Refusal ? error.message : "The server did not answer, so this may not be stored. Try again.";
  }
}

async function send(form, button) {
  // Not `form.action`, which a button of that name hides.
  const address = form.getAttribute("action");
  const response = await ask(address, { method: "POST", body: new URLSearchParams(new FormData(form, button)) });
  if (response.headers.has("Location")) {
    const target = response.headers.get("Location");
    if (target.split("?")[0] === location.pathname) location.reload();
    else location.assign(target);
  } else if (form.matches(".draw")) {
    one("#review").replaceWith(one("#review", parse(await response.text())));
    showDecision(0);
  } else if (form.matches(".decision")) {
    labelled(form, await response.json());
  } else {
    markDecided(form.closest(".card"), (await response.json()).outcome);
    one(".outcome", form).focus({ preventScroll: true });
  }
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post" || "plain" in form.dataset) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  await reporting(form, () => send(form, event.submitter));
  form.ariaBusy = null;
});

document.addEventListener("change", ({ target }) => {
  if (target.matches(".card [name=tool]")) reporting(target.form, () => showFieldsOf(target));
});

document.addEventListener("click", ({ target }) => {
  if (target.matches("#tidy")) for (const card of all(".decided")) card.remove();
  const step = { s: 1, b: -1 }[target.dataset?.key];
  if (step && !one("[aria-busy]")) showDecision(step);
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const { key, target } = event, decision = currentDecision();
  if (decision && target.matches("[name=other]")) {
    if (key === "Escape") decision.focus();
    if (key !== "Enter") return;
    event.preventDefault(); // It would press the first candidate.
    one("[data-typed]", decision).click();
  } else if (target.matches("input, textarea, select") || (key === "Enter" && target.matches("a, button, summary"))) {
    return;
  } else if (decision && /^(Enter|[1-6ntsb])$/.test(key)) {
    event.preventDefault();
    if (!event.repeat) labelByKey(event, decision); // A key that is held down must not label what nobody saw.
  } else if (key === "j" || key === "k") {
    moveAmongCards(key === "j" ? 1 : -1);
  } else if (key === "/" && one("[type=search]")) {
    event.preventDefault();
    one("[type=search]").focus();
  }
});

// Start

async function poll() {
  const notice = one("#connection");
  try {
    // A hidden inbox goes on, so that its tab's title counts what waits.
    if (!document.hidden || one("#cards")) await Promise.all([refreshInbox(), refreshJob()]);
    notice.textContent = "";
  } catch (error) {
    notice.textContent = error instanceof Refusal ? error.message : "The server does not answer. Still trying.";
  }
  showTimes();
  setTimeout(poll, pause());
}

const pause = () => (document.hidden ? 5 * POLL_MS : one("[data-poll] .busy") ? POLL_MS / 4 : POLL_MS);

showTimes();
setInterval(showTimes, 1000);
if (one("#waiting")) setTimeout(poll, pause());
one("[data-undrawn] .draw")?.requestSubmit();
