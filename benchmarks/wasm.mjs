// The Node half of wasm.py. It reads a job, and prints each engine's median milliseconds with its outputs.
import {readFileSync} from "node:fs";
import {createRequire} from "node:module";

const job = JSON.parse(readFileSync(0, "utf8"));
const ort = createRequire(`${job.modules}/`)("onnxruntime-web");
const mapped = (object, change) => Object.fromEntries(Object.entries(object).map(([name, x]) => [name, change(x)]));
const median = numbers => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

const arrays = {float32: Float32Array, int32: Int32Array};
const feed = mapped(job.feed, x => ({...x, data: arrays[x.type].from(x.data)}));
const tensors = mapped(feed, x => new ort.Tensor(x.type, x.data, x.shape));

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(job.onnx));
const model = await (await import(`${job.library}/net.mjs`)).load(readFileSync(`${job.library}/net.wasm`));
const engines = {tfkiln: () => model.run(feed), onnxruntime: () => session.run(tensors)};

const turns = mapped(engines, () => []);
for (let round = 0; round < 7; round++) {
    for (const [name, run] of Object.entries(engines)) {
        const times = [], deadline = performance.now() + 300;
        while (times.length < 3 || performance.now() < deadline) {
            const start = performance.now();
            await run();
            times.push(performance.now() - start);
        }
        turns[name].push(median(times));
    }
}
const report = {};
for (const [name, run] of Object.entries(engines)) report[name] = [median(turns[name]), mapped(await run(), y => [...y.data])];
console.log(JSON.stringify(report));
