// An application on ioredis that adds 1 to `n` under WATCH.
import { createRequire } from "node:module";
import process from "node:process";

const Redis = createRequire(import.meta.url)("ioredis");
const client = new Redis(process.env.REDIS_URL);
client.on("error", () => {});

await client.watch("n");
const old = Number(await client.get("n"));
await client.multi().set("n", old + 1).exec();
client.disconnect();
