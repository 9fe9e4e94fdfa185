-- Applies entries of a consumer group and adds them to the tally, in one step. Follows entry.lua.
--
-- KEYS[1] is the tally. header.seen and header.stream, if set, say which keys are the keys of events seen
-- and the group's own stream. An error reply means that nothing ran.
-- A span is 'AFTER THROUGH', in ids so padded that they compare as text. header.spans are the page's.
-- header.counts[n] is the number of commands of entry n. The entries' ids are the last arguments.
-- The answer is { 'ran', pages, spans, a letter per entry, error, whether they were acknowledged }, with
-- the letters of commands.lua. Without entries, or if the tally has some, it is { 'filled' or 'overlap', tally }.
local tally, seen, stream = KEYS[1], header.seen and KEYS[header.seen], header.stream and KEYS[header.stream]
local run, MAX_RUNS, ID = 'run:' .. header.owner, 32, 41

local function padded(id)
  local millis, sequence = id:match('(%d+)-(%d+)')
  return ('0'):rep(20 - #millis) .. millis .. '-' .. ('0'):rep(20 - #sequence) .. sequence
end

local function after(span) return span:sub(1, ID) end
local function through(span) return span:sub(-ID) end

local found = try('HMGET', tally, 'format', 'pages', 'done', run, 'dropped')
if is_error(found) then return refused(found) end
if found[1] and found[1] ~= '1' then return { 'unreadable' } end
-- Each run notes the number of its last page, so it sees when the server has lost that page.
if header.known > (tonumber(found[4] or found[5]) or 0) then return { 'behind' } end

local done = {}
for span in (found[3] or ''):gmatch('%S+ %S+') do done[#done + 1] = span end

local function overlaps()
  local at = 1
  for _, span in ipairs(header.spans) do
    while done[at] and through(done[at]) <= after(span) do at = at + 1 end
    if done[at] and after(done[at]) < through(span) then return true end
  end
end

-- Stores the tally with the page's spans, or with their part up to the id last. Returns how many it has.
local function add_spans(last)
  for _, span in ipairs(header.spans) do
    if last and after(span) >= last then break end
    done[#done + 1] = last and through(span) > last and after(span) .. ' ' .. last or span
  end
  table.sort(done)
  local joined = {}
  for _, span in ipairs(done) do
    local top = joined[#joined]
    if not top or after(span) > through(top) then
      joined[#joined + 1] = span
    elseif through(span) > through(top) then
      joined[#joined] = after(top) .. ' ' .. through(span)
    end
  end
  try('HSET', tally, 'done', table.concat(joined, ' '))
  return #joined
end

local function mark() return try('HSET', tally, 'format', '1') end

local entries = #header.counts
if entries == 0 or overlaps() then
  local fills = entries == 0 and #header.spans > 0
  -- WAIT covers only what this connection wrote.
  local marked = (fills or header.waits) and write_first(mark, 1, 0, 2)
  if is_error(marked) then return refused(marked) end
  if fills then
    add_spans()
    for _, span in ipairs(header.spans) do try('HDEL', tally, 'partial:' .. through(span)) end
  end
  return { entries == 0 and 'filled' or 'overlap', try('HGETALL', tally) }
end

-- The tally is written first: if that is refused, nothing may happen.
local marked = early_refusal('HLEN', tally) or seen and try('ZCARD', seen)
if not is_error(marked) then marked = write_first(mark, 1, #header.steps, 2) end
if is_error(marked) then return refused(marked) end

local letters, failure, ids = {}, '', #ARGV - entries
local step, at, finished = 1, 2, 0
for index, count in ipairs(header.counts) do
  local key = seen and header.keys[index]
  local is_repeat = key and (tonumber(try('ZSCORE', seen, key)) or -1) >= header.forget_before
  if is_repeat then
    letters[index] = 'R'
  else
    letters[index], failure = run_entry(count, step, at)
  end
  step, at = skip_entry(count, step, at)
  if key and not is_repeat and letters[index] ~= 'F' then try('ZADD', seen, format('%d', header.now), key) end
  if failure ~= '' then break end
  finished = index
end

local last
if letters[finished + 1] == 'P' then
  last = padded(ARGV[ids + finished + 1])
  try('HSET', tally, 'partial:' .. last, failure)
elseif failure ~= '' then
  last = finished > 0 and padded(ARGV[ids + finished]) or padded('0-0')
end
local spans = add_spans(last)

-- As rank_of in consume/tally.rs.
local pages, rank = (tonumber(found[2]) or 0) + 1, 0
while rank < 64 and (pages - 1) % 2 ^ (rank + 1) == 0 do rank = rank + 1 end
try('HSET', tally, 'pages', format('%d', pages), run, format('%d', pages), 'sample:' .. rank, header.samples)

if not found[4] then
  local runs, oldest, oldest_page = 0, nil, pages
  local fields = try('HGETALL', tally)
  for index = 1, #fields, 2 do
    local page = fields[index]:find('^run:') and tonumber(fields[index + 1])
    if page then runs = runs + 1 end
    if page and page < oldest_page then oldest, oldest_page = fields[index], page end
  end
  if runs > MAX_RUNS then
    try('HSET', tally, 'dropped', format('%d', oldest_page))
    try('HDEL', tally, oldest)
  end
end
if seen then try('ZREMRANGEBYSCORE', seen, '-inf', format('(%d', header.forget_before)) end

-- Acknowledged here, an entry and its effects survive a failover together or not at all.
local is_acknowledged = stream ~= nil
for first = 1, stream and finished or 0, 4000 do
  local reply = try('XACK', stream, header.group, unpack(ARGV, ids + first, ids + math.min(first + 3999, finished)))
  is_acknowledged = is_acknowledged and not is_error(reply)
end
return { 'ran', pages, spans, table.concat(letters), failure, is_acknowledged and 1 or 0 }
