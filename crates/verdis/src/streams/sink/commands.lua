-- Applies a page of a replay and moves its checkpoint, in one step. Follows commands/entry.lua.
--
-- KEYS[1] is the job's hash and, with key fields, KEYS[2] its keys seen. An error reply means that nothing ran.
-- header.mode 'open' takes the job over, and answers { checkpoint, after }. It must name the present owner,
-- or else only learns it. So a late copy cannot take the job from a run that began after it.
-- Otherwise header.entries[n] is { bookmark, number of commands, idempotency key or '' }, and the answer
-- is { 'ran', a letter per entry, error }: Delivered, Repeated, Failed, or Partly failed.
local job, seen = KEYS[1], header.has_key_fields and KEYS[2]

local found = try('HMGET', job, 'format', 'owner', 'step', 'letters', 'error', 'checkpoint', 'after', 'keys')
if is_error(found) then return refused(found) end
if found[1] and found[1] ~= '1' then return { 'unreadable' } end
local is_owner, step = found[2] == header.owner, tonumber(found[3])

local function expire()
  if header.ttl then
    renew(job)
    if seen then renew(seen) end
  end
end

if header.mode == 'open' then
  if found[2] and not is_owner and found[2] ~= header.previous_owner then return { 'owned', found[2] } end
  local function take() return try('HSET', job, 'format', '1', 'owner', header.owner, 'step', '0') end
  -- WAIT covers only what this connection wrote, so a resend writes too.
  if is_owner then try('HSET', job, 'owner', header.owner) end
  local taken = is_owner or write_first(take, 1, 0, 2)
  if is_error(taken) then return refused(taken) end
  expire()
  return { 'opened', found[6] or '', found[7] or '' }
end

-- Owners never come again, so with the previous one the server has gone back.
if not is_owner then return { found[2] and found[2] ~= header.previous_owner and 'taken' or 'behind' } end
if header.step == step then
  -- A resend. WAIT covers only what this connection wrote.
  try('HSET', job, 'owner', header.owner)
  return { 'ran', found[4] or '', found[5] or '' }
end
if header.step ~= step + 1 then return { 'behind' } end

-- The server can evict one hash and keep the other, so the job's hash counts the keys seen.
local key_count = seen and try('HLEN', seen) or 0
if is_error(key_count) then return refused(key_count) end
if key_count < (tonumber(found[8]) or 0) then return { 'keys_lost' } end

-- The step is written first: if that is refused, nothing may happen.
local function mark() return try('HSET', job, 'step', header.step, 'letters', '', 'error', '') end
local marked = early_refusal('HLEN', job) or write_first(mark, 1, #header.steps, 2)
if is_error(marked) then return refused(marked) end

local letters, failure, applied = {}, '', 0
local size, at = 1, 2
for index, entry in ipairs(header.entries) do
  local id, count, key = entry[1], entry[2], entry[3]
  local is_repeat = key ~= '' and try('HEXISTS', seen, key) == 1
  if is_repeat then
    letters[index] = 'R'
  else
    letters[index], failure = run_entry(count, size, at)
  end
  size, at = skip_entry(count, size, at)
  if letters[index] == 'F' then break end
  applied = index
  -- An entry without commands has applied in another slot, which can lose it and then needs this very entry.
  if key ~= '' and not is_repeat then try('HSET', seen, key, count == 0 and id or '') end
  if letters[index] == 'P' then
    try('HSET', job, 'failed:' .. id, failure)
    break
  end
end

letters = table.concat(letters)
if failure == '' then
  try('HSET', job, 'letters', letters, 'checkpoint', header.checkpoint, 'after', '')
else
  -- The checkpoint stays, with a bookmark of each stream's last entry that has applied since.
  local after, place_of = {}, {}
  local function note(bookmark)
    local stream = bookmark:match('@.*') or ''
    place_of[stream] = place_of[stream] or #after + 1
    after[place_of[stream]] = bookmark
  end
  for bookmark in (found[7] or ''):gmatch('%S+') do note(bookmark) end
  for index = 1, applied do note(header.entries[index][1]) end
  try('HSET', job, 'letters', letters, 'error', failure, 'after', table.concat(after, ' '))
end
for _, note in ipairs(header.notes) do try('HSET', job, note[1], note[2]) end
if seen then try('HSET', job, 'keys', try('HLEN', seen)) end
expire()
return { 'ran', letters, failure }
