// Whatever comes from the server is put into the page by `fill` or `textContent`, and so only ever as text.

const $ = selector => document.querySelector(selector);
const sleep = ms => new Promise(wake => setTimeout(wake, ms));
const short = id => id.slice(-8);
const clock = time => new Date(time).toLocaleTimeString();

if (location.hash) {
  sessionStorage.token = location.hash.slice(1);
  history.replaceState(null, '', location.pathname);
}
addEventListener('hashchange', () => location.reload());

async function call(path, body) {
  const response = await fetch(`api/${path}`, {
    method: body ? 'POST' : 'GET',
    headers: { authorization: `Bearer ${sessionStorage.token}` },
    body: JSON.stringify(body),
  });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
}

// Characters that hide or reorder others are spelt out, so that an approver reads what will run.
const visible = text =>
  text.replace(/[^\n\P{C}]|[\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu, odd => `\\u{${odd.codePointAt(0).toString(16)}}`);

function fill(row, texts) {
  for (const slot of row.querySelectorAll('[data-text]')) {
    const text = visible(texts[slot.dataset.text]);
    if (slot.textContent !== text) slot.textContent = text;
  }
}

// `actions` gives, for the class of each button, the route and the body that it posts.
function wire(parent, actions) {
  for (const [name, request] of Object.entries(actions)) {
    parent.querySelector(`button.${name}`).onclick = async () => {
      $('#problem').textContent = '';
      await call(...request()).catch(error => ($('#problem').textContent = error.message));
      refresh();
    };
  }
}

// A button that has just moved may lie under a click that was meant for another, so it rests for a moment.
const places = new WeakMap();
function steady() {
  for (const button of document.querySelectorAll('button.approve')) {
    const place = { top: button.offsetTop };
    if (places.get(button)?.top === place.top) continue;
    places.set(button, place);
    button.disabled = true;
    sleep(700).then(() => (button.disabled = places.get(button) !== place));
  }
}

// Rows that stay are left in place, with what has been typed into them.
function show(list, template, items, key, texts, actions) {
  const stale = new Map([...list.children].map(row => [row.dataset.key, row]));
  for (const item of items) {
    let row = stale.get(key(item));
    if (!stale.delete(key(item))) {
      row = list.appendChild($(template).content.firstElementChild.cloneNode(true));
      row.dataset.key = key(item);
      wire(row, actions(item, row));
    }
    fill(row, texts(item));
  }
  stale.forEach(row => row.remove());
}

function tripping(scope) {
  const trip = mode => () => ['breaker/trip', { scope, mode, reason: $('#breaker input').value }];
  return { pause: trip('pause'), end: trip('end') };
}

function render({ trips }, { approvals: requests }, { runs }) {
  show($('#breaker ul'), '#trip', trips, trip => JSON.stringify(trip.scope), trip => ({
    what: `${trip.mode === 'end' ? 'Ended' : 'Paused'}: ` +
      (trip.scope.run ? `Run ${short(trip.scope.run)}` : trip.scope === 'tenant' ? 'all Runs' : 'all Runs of every tenant'),
    why: `By ${trip.by} at ${clock(trip.at)}${trip.reason && ': '}${trip.reason}`,
  }), trip => ({ reset: () => ['breaker/reset', { scope: trip.scope }] }));

  const owner = run => `Run ${short(run)}${runs.some(live => live.run_id === run) ? '' : ' (not live)'}`;
  show($('#requests ul'), '#request', requests, request => request.id, request => ({
    kind: request.action.kind,
    name: request.action.name,
    arguments: JSON.stringify(request.action.arguments, null, 2) ?? '',
    rule: request.rule,
    origin: [
      `Asked by ${request.requester}`,
      request.run_id && owner(request.run_id),
      request.other_approver && 'needs another approver',
      `expires at ${clock(request.expires_at)}`,
    ].filter(Boolean).join(' · '),
  }), (request, row) => {
    const rule = verb => () => [`approvals/${request.id}/${verb}`, { note: row.querySelector('input').value }];
    return { approve: rule('approve'), deny: rule('deny') };
  });

  show($('#runs ul'), '#run', runs, run => run.attempt_id, run => ({
    state: run.state,
    task: run.task ?? 'No task given',
    facts: [
      `Run ${short(run.run_id)}`,
      run.agent,
      `started by ${run.runner} at ${clock(run.started_at)}`,
      `${run.tokens.toLocaleString()} tokens`,
      run.cost_usd && `$${run.cost_usd.toFixed(2)}`,
    ].filter(Boolean).join(' · '),
  }), run => tripping({ run: run.run_id }));

  document.title = `${requests.length ? `(${requests.length}) ` : ''}Approvals`;
}

// A number keeps its spelling, since a large integer would be shown rounded.
const exactly = (key, value, { source } = {}) =>
  typeof value === 'number' && source && String(value) !== source ? JSON.rawJSON(source) : value;

let isStale = false, isLoading = false, isRefused = false;

// A burst of events costs one round of requests at a time.
async function refresh() {
  isStale = true;
  if (isLoading) return;
  for (isLoading = true; isStale && !isRefused; await sleep(100)) {
    isStale = false;
    try {
      const load = async (path, reviver) => JSON.parse(await (await call(path)).text(), reviver);
      render(...await Promise.all([load('breaker'), load('approvals', exactly), load('runs')]));
      report('Live', false);
    } catch (error) {
      isRefused = error.status === 401;
      report(isRefused ? 'Open the address that `approvals` printed, with its token.' : 'The server does not answer, so this may be out of date.', true);
    }
    steady();
  }
  isLoading = false;
}

function report(text, isLost) {
  $('#connection').textContent = text;
  $('#connection').classList.toggle('lost', isLost);
  $('main').hidden = isRefused;
}

wire($('#breaker .controls'), tripping('tenant'));
// Spending, expiry and a host that falls silent make no event.
setInterval(refresh, 3000);

// `EventSource` cannot send a token. Each event is only a reason to look again, so none needs to be read or resumed.
while (!isRefused) {
  try {
    const events = (await call('events')).body.getReader();
    do refresh(); while (!(await events.read()).done);
  } catch {
    refresh();
  }
  await sleep(1000);
}
