// `bullmq_client.mjs PORT`: for each count on its input, adds that many jobs one by one while a
// worker finishes them. After each count it prints the seconds that it took.
import console from "node:console";
import { createRequire } from "node:module";
import { performance } from "node:perf_hooks";
import process from "node:process";
import { createInterface } from "node:readline";

// Unlike `import`, `require` looks in NODE_PATH.
const { Queue, Worker } = createRequire(import.meta.url)("bullmq");
const connection = { host: "127.0.0.1", port: Number(process.argv[2]) };
const queue = new Queue("jobs", { connection });
const worker = new Worker("jobs", async () => "done", { connection });

function completion(count) {
  let left = count;
  return new Promise((resolve) => {
    worker.removeAllListeners("completed").on("completed", () => {
      left -= 1;
      if (left === 0) resolve();
    });
  });
}

for await (const line of createInterface({ input: process.stdin })) {
  const start = performance.now();
  const count = Number(line);
  const completed = completion(count);
  for (let job = 0; job < count; job += 1) await queue.add("note", { job });
  await completed;
  console.log((performance.now() - start) / 1000);
}
