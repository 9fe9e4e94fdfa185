// A BullMQ application: `bullmq_app.mjs producer` or `bullmq_app.mjs worker`.
import console from "node:console";
import { appendFileSync } from "node:fs";
import { createRequire } from "node:module";
import { performance } from "node:perf_hooks";
import process from "node:process";
import { createInterface } from "node:readline";
import { URL } from "node:url";

// Unlike `import`, `require` looks in NODE_PATH.
const { Queue, Worker } = createRequire(import.meta.url)("bullmq");
const { hostname, port } = new URL(process.env.REDIS_URL);
const sentinels = (process.env.SENTINEL_PORTS.match(/\d+/g) ?? []).map((each) => ({
  host: hostname,
  port: Number(each),
}));
const connection = sentinels.length
  ? { sentinels, name: process.env.MASTER_NAME }
  : { host: hostname, port: Number(port) };
const options = { connection, prefix: process.env.KEY_PREFIX ?? "bull" };

async function note({ data }) {
  appendFileSync(process.env.RUNS_FILE, `${data.job}\n`);
  // The result lets the relay tell which request finishes this job.
  return `${data.job}:done`;
}

async function produce() {
  const queue = new Queue("jobs", options).on("error", console.error);
  for await (const job of createInterface({ input: process.stdin })) {
    const start = performance.now();
    let outcome = "confirmed";
    try {
      await queue.add("note", { job });
    } catch (error) {
      console.error(error);
      outcome = "raised";
    }
    console.log(`${outcome} ${(performance.now() - start) / 1000}`);
  }
}

if (process.argv[2] === "worker") {
  new Worker("jobs", note, options).on("error", console.error);
} else {
  await produce();
}
