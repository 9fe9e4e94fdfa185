// A BullMQ application: `jobs.mjs COUNT` queues jobs, and works until all are done.
import { createRequire } from "node:module";
import process from "node:process";

const require = createRequire(import.meta.url);
const { Queue, Worker } = require("bullmq");
const Redis = require("ioredis");

const count = Number(process.argv[2]);
const connection = new Redis(process.env.REDIS_URL, { maxRetriesPerRequest: null });
const queue = new Queue("orders", { connection });
const worker = new Worker("orders", (job) => connection.rpush("done", job.data.number), {
  connection,
  drainDelay: 1,
});
worker.on("error", () => {});
let completed = 0;
const finished = new Promise((resolve) => worker.on("completed", () => ++completed === count && resolve()));
for (let number = 0; number < count; number++) {
  await queue.add("order", { number });
}
await finished;
process.exit(0);
