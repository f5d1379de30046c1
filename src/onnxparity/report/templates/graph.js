// The explorable graph. It draws only what is in view, and names only ever become text nodes.

// In pixels at full size. ACROSS and DOWN go from one box to the next, and leave room for the edges.
const WIDTH = 168, HEIGHT = 40, ACROSS = 188, DOWN = 64;
const LETTERS = 24; // what fits in a box
const FARTHEST = 0.15; // the view then holds some 1,400 boxes at most, and a redraw takes time for each
const NEAREST = 2; // three boxes then fill the view's width
const LEGIBLE = 0.45; // smaller labels cannot be read, and are left out
const FAR = 3 * ACROSS; // edges that reach further sideways share one straight line, or a wide fan would be a smear
const MOST_LEAVING = 200; // more edges that leave the view cannot be told apart, and are slow to paint
const MOST_LISTED = 30; // a region may be the whole graph
const SLIP = 4; // a press that moves by fewer pixels is a click, not a drag

const byId = (id) => document.getElementById(id);
const { nodes, regions, causes } = JSON.parse(byId("graph-data").textContent);
const view = byId("view");
const camera = { x: 0, y: 0, scale: 1 }; // x and y are in the middle of the view
const edges = nodes.flatMap((node) => node.reads.map((read) => [nodes[read], node]));
for (const [place, node] of nodes.entries()) {
  const ofItsRegion = node.region === null ? "unknown" : regions[node.region].agrees ? "agrees" : "differs";
  const state = node.finding ? "differs" : ofItsRegion;
  Object.assign(node, { place, state, x: node.column * ACROSS, y: node.row * DOWN });
}
const differing = nodes.filter((node) => node.state === "differs");
// One node for each finding, in their order, and then one for each other region that differs.
const blamed = causes.map((_, index) => nodes.find((node) => node.finding === index + 1));
const explained = new Set(nodes.filter((node) => node.finding).map((node) => node.region));
const others = new Map(differing.filter((node) => !explained.has(node.region)).reverse().map((node) => [node.region, node]));
const differences = [...blamed.filter(Boolean), ...[...others.values()].reverse()];
const extent = (axis) => [Math.min, Math.max].map((pick) => nodes.reduce((end, node) => pick(end, node[axis]), 0));
const bounds = { x: extent("x"), y: extent("y") };
let chosen, matches = [], match = 0, isStale = false;

const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const ending = (text) => (text.length <= LETTERS ? text : "\u2026" + text.slice(1 - LETTERS));
const label = (node) => (node.name.startsWith(`${node.op}:`) ? node.name : `${node.op} ${node.name}`);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const isChosen = (node) => node === chosen || (node.region !== null && node.region === chosen.region);

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(view.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// The view is drawn around the camera, since a browser's coordinates are too coarse far down a long graph.
const at = (x, y) => `${x - camera.x},${y - camera.y}`;

function box(node, isMatch) {
  const classes = ["vertex", node.state, isChosen(node) ? "chosen" : "", isMatch ? "match" : ""];
  const made = shape("g", { class: classes.join(" "), transform: `translate(${at(node.x, node.y)})` },
    shape("title", {}, `${node.op} ${node.name}`),
    shape("rect", { x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: 5 }));
  made.dataset.place = node.place;
  if (camera.scale >= LEGIBLE) {
    made.append(shape("text", { y: -3 }, ending(node.op)), shape("text", { y: 12, class: "small" }, ending(node.name)));
  }
  return made;
}

function curve([from, to]) {
  const gap = DOWN - HEIGHT, top = from.y + HEIGHT / 2, bottom = to.y - HEIGHT / 2;
  const bend = (x, nextX, y) =>
    `${Math.abs(nextX - x) > FAR ? "L" : "C"}${at(x, y + gap / 2)} ${at(nextX, y + gap / 2)} ${at(nextX, y + gap)}`;
  if (to.row === from.row + 1) return `M${at(from.x, top)}${bend(from.x, to.x, top)}`;
  const lane = from.x + (to.x < from.x ? -ACROSS : ACROSS) / 2; // between two columns, so that it crosses no box
  return `M${at(from.x, top)}${bend(from.x, lane, top)}L${at(lane, bottom - gap)}${bend(lane, to.x, bottom - gap)}`;
}

function draw() {
  isStale = false;
  const { width, height } = view.getBoundingClientRect();
  const reachX = (width / camera.scale + ACROSS) / 2, reachY = (height / camera.scale + DOWN) / 2;
  const meets = (a, b) =>
    Math.min(a.x, b.x) < camera.x + reachX && Math.max(a.x, b.x) > camera.x - reachX &&
    a.y < camera.y + reachY && b.y > camera.y - reachY;
  const shown = new Set(nodes.filter((node) => meets(node, node))), found = new Set(matches);
  const byEndsShown = [[], [], []];
  for (const edge of edges) if (meets(...edge)) byEndsShown[shown.has(edge[0]) + shown.has(edge[1])].push(edge);
  const [passing, leaving, within] = byEndsShown;
  const drawn = within.concat(leaving.concat(passing).slice(0, MOST_LEAVING));
  view.setAttribute("viewBox", `0 0 ${width} ${height}`); // so that it shrinks to fit a printed page
  const transform = `translate(${width / 2},${height / 2}) scale(${camera.scale})`;
  view.replaceChildren(shape("g", { transform, "text-anchor": "middle" },
    shape("path", { class: "edge", d: drawn.map(curve).join("") }),
    ...[...shown].map((node) => box(node, found.has(node)))));
}

function redraw() {
  if (!isStale) requestAnimationFrame(draw);
  isStale = true;
}

// Moves the camera by so many pixels of the screen, but not off the graph.
function pan(right, down) {
  camera.x = clamp(camera.x + right / camera.scale, ...bounds.x);
  camera.y = clamp(camera.y + down / camera.scale, ...bounds.y);
  redraw();
}

// Zooms about a point, which is given in pixels from the middle of the view.
function zoom(factor, right = 0, down = 0) {
  const before = camera.scale;
  camera.scale = clamp(before * factor, FARTHEST, NEAREST);
  pan(right * (camera.scale / before - 1), down * (camera.scale / before - 1));
}

// Puts a tick for each node on the strip, whose height is 2.
function tick(id, marked, top, bottom) {
  const width = byId("strip").viewBox.baseVal.width;
  const places = new Set(marked.map((node) => Math.round((width * (node.place + 0.5)) / nodes.length)));
  byId(id).setAttribute("d", [...places].map((x) => `M${x},${top}V${bottom}`).join(""));
}

function facts(node) {
  const region = regions[node.region], members = nodes.filter(isChosen);
  const link = element("a", { href: `#finding-${node.finding}`, textContent: `${node.finding}. ${causes[node.finding - 1]}` });
  const named = { "Node": label(node), ...(node.finding && { "Finding": link }) };
  if (!region) return node.finding ? named : { ...named, "Its region": "was not replayed" };
  const listed = members.slice(0, MOST_LISTED).map(label);
  if (members.length > MOST_LISTED) listed.push(`and ${(members.length - MOST_LISTED).toLocaleString("en")} more`);
  return {
    ...named,
    "Its region": !region.agrees ? "differs" : node.finding ? "is within its own rounding" : "agrees",
    "Own relative error": region.error,
    "Allowance": region.allowance,
    "Counterpart": region.counterpart,
    "The region's nodes": listed.join("\n"),
  };
}

function choose(node) {
  chosen = node;
  const line = (tag, content) => {
    const made = element(tag);
    made.append(content);
    return made;
  };
  const lines = Object.entries(facts(node)).flatMap(([term, told]) => [line("dt", term), line("dd", told)]);
  byId("panel").replaceChildren(...lines);
  tick("strip-chosen", [node], 1.2, 2);
  redraw();
}

function goTo(node) {
  Object.assign(camera, { x: node.x, y: node.y });
  choose(node);
}

function search() {
  const query = byId("search").value.trim().toLowerCase().replace(/^(\u2026|\.\.\.)/, "");
  const names = (node) => [node.name.toLowerCase(), label(node).toLowerCase()];
  matches = query ? nodes.filter((node) => names(node)[1].includes(query)) : [];
  // "Conv_1" is also part of "Conv_10", so a whole name goes first.
  match = Math.max(0, matches.findIndex((node) => names(node).includes(query)));
  byId("matches").value = query ? "no match" : "";
  byId("next").disabled = byId("previous").disabled = !matches.length;
  tick("strip-matches", matches, 0, 2);
  redraw();
  step(0);
}

function step(by) {
  if (!matches.length) return;
  match = (match + by + matches.length) % matches.length;
  byId("matches").value = `${(match + 1).toLocaleString("en")} of ${matches.length.toLocaleString("en")}`;
  goTo(matches[match]);
}

function nextDifference() {
  goTo(differences[(differences.findIndex(isChosen) + 1) % differences.length]);
}

function reset() {
  camera.scale = 1;
  goTo(differences[0] ?? nodes[0]);
  camera.y = Math.max(camera.y, Math.min(view.clientHeight / 2 - DOWN, bounds.y[1] / 2)); // no empty half on top
}

const buttons = {
  "previous": () => step(-1),
  "next": () => step(1),
  "difference": nextDifference,
  "zoom-in": () => zoom(1.4),
  "zoom-out": () => zoom(1 / 1.4),
  "left": () => pan(-view.clientWidth / 2, 0),
  "right": () => pan(view.clientWidth / 2, 0),
  "up": () => pan(0, -view.clientHeight / 2),
  "down": () => pan(0, view.clientHeight / 2),
  "reset": reset,
};
const keys = {
  "ArrowLeft": "left", "ArrowRight": "right", "ArrowUp": "up", "ArrowDown": "down",
  "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", "0": "reset",
};
view.onkeydown = (event) => {
  if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  buttons[keys[event.key]]();
};
for (const node of blamed.filter(Boolean)) {
  const link = element("a", { href: "#graph", className: "on-screen", textContent: "Show it in the graph" });
  link.onclick = () => goTo(node);
  byId(`finding-${node.finding}`).querySelector("h2").append(" ", link);
}
for (const [id, action] of Object.entries(buttons)) byId(id).onclick = action;
byId("search").oninput = search;
byId("search").onkeydown = (event) => {
  if (event.key === "Enter") step(event.shiftKey ? -1 : 1);
};
byId("strip").onclick = (event) => {
  const { left, width } = byId("strip").getBoundingClientRect();
  goTo(nodes[clamp(Math.floor(((event.clientX - left) / width) * nodes.length), 0, nodes.length - 1)]);
};

view.addEventListener("wheel", (event) => {
  if (!(event.ctrlKey || event.metaKey)) return; // the wheel alone scrolls the page; a pinch comes with Ctrl
  event.preventDefault();
  const { left, top, width, height } = view.getBoundingClientRect();
  zoom(2 ** (-event.deltaY / 300), event.clientX - left - width / 2, event.clientY - top - height / 2);
}, { passive: false });

// The node is noted at the press, because a redraw may replace its box before the release.
let press = null;
view.onpointerdown = (event) => {
  if (event.button) return;
  press = { x: event.clientX, y: event.clientY, node: nodes[event.target.closest(".vertex")?.dataset.place] };
  view.setPointerCapture(event.pointerId);
};
view.onpointermove = ({ clientX: x, clientY: y }) => {
  if (!press || (press.node && Math.hypot(press.x - x, press.y - y) < SLIP)) return;
  pan(press.x - x, press.y - y);
  press = { x, y };
};
view.onpointerup = () => {
  if (press?.node) choose(press.node);
  press = null;
};
view.onpointercancel = () => (press = null);
window.onresize = redraw;

byId("no-script").remove();
byId("graph").hidden = false;
byId("difference").disabled = !differences.length;
tick("strip-differences", differing, 0, 2);
reset();
search();
draw();
