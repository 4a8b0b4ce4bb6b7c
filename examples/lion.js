// Lion in float32, in JavaScript, written from docs/reference/spec.md. It needs only Node.js:
//
//     lion-suite check --command "node examples/lion.js" --vector "lion-*"

const fs = require("fs");
const [input, output] = process.argv.slice(2);

// The vector.
const file = fs.readFileSync(input);
const start = 8 + Number(file.readBigUInt64LE(0));
const index = JSON.parse(file.subarray(8, start));
const { rule, tensors, steps, complex } = JSON.parse(index.__metadata__["lion-suite"]);

function read(key, Type = Float32Array) {
  const [from, to] = index[key].data_offsets;
  return new Type(Uint8Array.from(file.subarray(start + from, start + to)).buffer);
}

function skip(what) {
  console.log(`${what} is not supported`);
  process.exit(77);
}

if (rule.rule !== "Lion") skip("another rule than Lion");
if (complex.length || tensors.some((name) => index[`param/${name}`].dtype !== "F32")) {
  skip("another dtype than float32");
}
for (const name of ["schedule", "clip", "slot_dtype", "caution", "cautious_decay"]) {
  if (rule[name]) skip(name);
}
if (rule.decay_scale !== "lr") skip("decay_scale");

// The spec's arithmetic. A sum or product in float64 rounds to the right float32.
const TINY = 2 ** -126;
const load = (x) => (Math.abs(Math.fround(x)) < TINY ? 0 : Math.fround(x));
const add = (a, b) => load(a + b);
const times = (a, b) => (Math.abs(Math.fround(a * b)) <= TINY ? 0 : Math.fround(a * b));
const average = (old, now, beta) => add(times(beta, old), times(add(1, -beta), now));

function isExcluded(name, rank) {
  const { names = [], max_rank = null } = rule.no_decay ?? {};
  return (max_rank !== null && rank <= max_rank) || names.some((x) => new RegExp(x).test(name));
}

// The steps.
const [b1, b2] = rule.betas.map(load);
const lrs = index.lr ? read("lr", Float64Array) : Array(steps).fill(rule.lr);
const results = [];
for (const name of tensors) {
  const { shape } = index[`param/${name}`];
  const wd = isExcluded(name, shape.length) ? 0 : load(rule.weight_decay);
  const decayed = (x, p) => (wd === 0 ? x : add(x, times(wd, p)));
  const param = read(`param/${name}`);
  const grads = read(`grad/${name}`);
  const size = param.length;
  const m = new Float32Array(size);
  const params = new Float32Array(steps * size);
  const moments = new Float32Array(steps * size);
  for (let step = 0; step < steps; step++) {
    for (let at = 0; at < size; at++) {
      const p = load(param[at]);
      let g = load(grads[(step * size + at) % grads.length]);
      if (rule.maximize) g = -g;
      if (rule.decay === "l2") g = decayed(g, p);
      let direction = Math.sign(average(m[at], g, b1));
      if (rule.decay === "decoupled") direction = decayed(direction, p);
      m[at] = average(m[at], g, b2);
      param[at] = add(p, times(-load(lrs[step]), direction));
    }
    params.set(param, step * size);
    moments.set(m, step * size);
  }
  results.push([`result/param/${name}`, shape, params], [`result/exp_avg/${name}`, shape, moments]);
}

// The result.
const header = {};
let offset = 0;
for (const [key, shape, values] of results) {
  const data_offsets = [offset, (offset += values.byteLength)];
  header[key] = { dtype: "F32", shape: [steps, ...shape], data_offsets };
}
const text = Buffer.from(JSON.stringify(header));
const length = Buffer.alloc(8);
length.writeBigUInt64LE(BigInt(text.length));
const data = results.map(([, , values]) => Buffer.from(values.buffer));
fs.writeFileSync(output, Buffer.concat([length, text, ...data]));
