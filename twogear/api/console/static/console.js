// Keeps pages live, and sends forms without leaving them. The server writes all markup; this adds only text.

const POLL_MS = 2000;
// Longer than a double click or a doubled key, and shorter than anyone can read a new question.
const PAUSE_MS = 700;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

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
// This machine's clock may be wrong, so deadlines are counted by the server's.
const skew = Date.parse(one("[data-now]")?.dataset.now) - Date.now();

function timeLeft(ms) {
  const seconds = Math.floor(ms / 1000), minutes = Math.floor(seconds / 60), hours = Math.floor(minutes / 60);
  if (ms <= 0) return "Expired";
  if (hours >= 48) return `${Math.floor(hours / 24)} days left`;
  if (hours) return `${hours} h ${minutes % 60} min left`;
  return minutes ? `${minutes} min ${seconds % 60} s left` : `${seconds} s left`;
}

function showTimes() {
  for (const time of all("time[data-form=clock], time[data-form=date]")) {
    time.textContent = FORMS[time.dataset.form].format(new Date(time.dateTime));
    delete time.dataset.form;
  }
  for (const clock of all("time[data-form=left]")) {
    const left = Date.parse(clock.dateTime) - Date.now() - skew;
    clock.textContent = timeLeft(left);
    clock.classList.toggle("bad", left < 15 * 60_000);
  }
}

// Live parts. One is drawn again when its `data-live` stamp changes or, if it has none, when its markup does.

const drawn = new WeakMap();
const stampOf = (part) => part.dataset.live || part.outerHTML;

function remember(root) {
  for (const part of [root, ...all("[data-live]", root)]) drawn.set(part, stampOf(part));
}

// Buttons that have just come under the pointer, or under a finger on Enter, stay deaf for a moment.
function pause(part) {
  const buttons = all("button:enabled", part);
  for (const button of buttons) button.disabled = true;
  setTimeout(() => buttons.forEach((button) => (button.disabled = false)), PAUSE_MS);
}

function redraw(part, fresh) {
  const link = part.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const scrolled = one(".items", part)?.scrollTop;
  remember(fresh);
  part.replaceWith(fresh);
  if (scrolled) one(".items", fresh)?.scrollTo(0, scrolled);
  if (link) one(`[href="${CSS.escape(link)}"]`, fresh)?.focus({ preventScroll: true });
  pause(fresh);
  showTimes();
}

async function refresh() {
  const main = one("[data-poll]"), response = await ask(main.dataset.poll);
  if (response.status === 204) return;
  const page = await parse(response);
  main.dataset.poll = one("[data-poll]", page).dataset.poll;
  for (const part of all("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && part.isConnected && stampOf(fresh) !== drawn.get(part)) redraw(part, fresh);
  }
  const mine = Number(one("#mine").dataset.count);
  if (one(".inbox")) document.title = `${mine ? `(${mine}) ` : ""}Inbox · Twogear`;
}

async function poll() {
  const notice = one("#connection");
  try {
    // A hidden inbox goes on, so that its tab's title counts what waits.
    if (!document.hidden || one(".inbox")) await refresh();
    notice.textContent = "";
  } catch (error) {
    notice.textContent = error instanceof Refusal ? error.message : "The server does not answer. Still trying.";
  }
  setTimeout(poll, interval());
}

const interval = () => (document.hidden ? 5 * POLL_MS : one("[data-busy]") ? POLL_MS / 4 : POLL_MS);

// Inbox

async function showFieldsOf(select) {
  const form = select.form, call = select.value;
  one("[data-fields]", form).replaceChildren();
  const page = await parse(await ask(`${form.getAttribute("action").split("?")[0]}?${new URLSearchParams({ call })}`));
  const fields = one("[data-fields]", page);
  if (fields && select.value === call) one("[data-fields]", form).replaceWith(fields);
}

// The server has answered an edit with what it would do. Only that part is taken, so the typing stays.
function showDraft(form, page) {
  const draft = one(".draft", page);
  one(".draft", form).replaceWith(draft);
  pause(draft);
  draft.focus();
}

function openItem(step) {
  const links = all(".items a"), here = links.findIndex((link) => link.ariaCurrent);
  links[here < 0 ? 0 : here + step]?.click();
}

// Review

const currentDecision = () => one(".decision:not([hidden])");

function showDecision(step) {
  const decisions = all(".decision");
  const next = decisions[decisions.indexOf(currentDecision()) + step];
  if (!next) return;
  for (const decision of decisions) decision.hidden = decision !== next;
  next.focus();
  pause(next);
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
  const selector = event.key === "Enter" ? "[data-suggested], .draw button" : `[data-key="${CSS.escape(event.key)}"]`;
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
    const target = new URL(response.headers.get("Location"), location.href);
    if (target.pathname + target.search === location.pathname + location.search) location.reload();
    else location.assign(target);
    return new Promise(() => {}); // The form stays busy until the next page has come.
  }
  if (form.matches(".draw")) {
    one("#review").replaceWith(one("#review", await parse(response)));
    showDecision(0);
  } else if (form.matches(".decision")) {
    labelled(form, await response.json());
  } else {
    showDraft(form, await parse(response));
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
  if (target.matches(".filters select")) target.form.requestSubmit();
});

document.addEventListener("input", ({ target }) => {
  if (target.closest("[data-fields]")) one(".draft", target.form)?.classList.remove("shown");
});

document.addEventListener("click", ({ target }) => {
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
    openItem(key === "j" ? 1 : -1);
  } else if (key === "/" && one("[type=search]")) {
    event.preventDefault();
    one("[type=search]").focus();
  }
});

// The browser's cache of pages would bring a form back as busy, and the page as it was.
addEventListener("pageshow", (event) => event.persisted && location.reload());

// Start

const zone = `twogear-zone=${encodeURIComponent(FORMS.date.resolvedOptions().timeZone)}`;
document.cookie = `${zone}; path=/; max-age=31536000; samesite=lax`;
remember(document.body);
all("[data-pause]").forEach(pause);
showTimes();
setInterval(showTimes, 1000);
if (one("[data-poll]")) setTimeout(poll, interval());
const open = one(".items [aria-current]");
if (open) one(".items").scrollTop = open.offsetTop - one(".items").clientHeight / 2;
one("[data-undrawn] .draw")?.requestSubmit();
