// ioredis with its default retries: `counting.mjs ROUNDS`. Each kind of write adds 1 per round.
import assert from "node:assert";
import { createRequire } from "node:module";
import process from "node:process";

const Redis = createRequire(import.meta.url)("ioredis");
const client = new Redis(process.env.REDIS_URL);
client.defineCommand("add", { numberOfKeys: 1, lua: "return redis.call('INCR', KEYS[1])" });

for (let number = 1; number <= Number(process.argv[2]); number++) {
  assert.deepEqual(await Promise.all([client.incr("single"), client.add("scripted")]), [number, number]);
  assert.deepEqual(await client.pipeline().incr("piped").exec(), [[null, number]]);
  assert.deepEqual(await client.multi().incr("block").exec(), [[null, number]]);
  let replies = null;
  while (replies === null) {
    await client.watch("watched");
    const old = Number(await client.get("watched"));
    replies = await client.multi().set("watched", old + 1).exec();
  }
}
await client.quit();
