-- Applies entries of a consumer group and adds them to the tally, in one step. Follows entry.lua.
--
-- KEYS[1] is the tally. header.seen and header.stream, if set, say which keys are the keys of events seen
-- and the group's own stream. An error reply means that nothing ran.
-- A span is 'AFTER THROUGH', in ids so padded that they compare as text. header.spans are the page's.
-- header.counts[n] is the number of commands of entry n. The entries' ids are the last arguments.
-- The answer is { 'ran', pages, spans, a letter per entry, a line per error, whether they were acknowledged }, with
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

-- Spans have one width, so a call parses only those near its page, however many there are.
local done, WIDTH = found[3] or '', 2 * ID + 2
local length = math.ceil(#done / WIDTH)
if #done > 0 and #done ~= length * WIDTH - 1 then return { 'unreadable' } end

local function done_at(place) return done:sub((place - 1) * WIDTH + 1, place * WIDTH - 1) end

-- The place of the first span that ends at or after id.
local function first_reaching(id)
  local low, high = 1, length + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if through(done_at(middle)) < id then low = middle + 1 else high = middle end
  end
  return low
end

local function overlaps()
  local at = first_reaching(after(header.spans[1]))
  for _, span in ipairs(header.spans) do
    while at <= length and through(done_at(at)) <= after(span) do at = at + 1 end
    if at <= length and after(done_at(at)) < through(span) then return true end
  end
end

-- Stores the tally with these spans, which are in order. Returns how many it has.
local function add_spans(spans)
  if #spans == 0 then return length end
  local first, joined = first_reaching(after(spans[1])), {}
  local function push(span)
    local top = joined[#joined]
    if not top or after(span) > through(top) then
      joined[#joined + 1] = span
    elseif through(span) > through(top) then
      joined[#joined] = after(top) .. ' ' .. through(span)
    end
  end
  local at = first
  local function push_done_up_to(id)
    while at <= length and after(done_at(at)) <= id do
      push(done_at(at))
      at = at + 1
    end
  end
  for _, span in ipairs(spans) do
    push_done_up_to(after(span))
    push(span)
  end
  push_done_up_to(through(joined[#joined]))
  local before = first > 1 and done:sub(1, (first - 1) * WIDTH - 1) .. ' ' or ''
  local rest = at <= length and ' ' .. done:sub((at - 1) * WIDTH + 1) or ''
  try('HSET', tally, 'done', before .. table.concat(joined, ' ') .. rest)
  return length - (at - first) + #joined
end

-- The page's spans without the cuts, which are spans in order too.
local function spans_without(cuts)
  local kept, at = {}, 1
  for _, span in ipairs(header.spans) do
    local from, to = after(span), through(span)
    while cuts[at] and after(cuts[at]) < to do
      if from < after(cuts[at]) then kept[#kept + 1] = from .. ' ' .. after(cuts[at]) end
      if from < through(cuts[at]) then from = through(cuts[at]) end
      if from > to then break end
      at = at + 1
    end
    if from < to then kept[#kept + 1] = from .. ' ' .. to end
  end
  return kept
end

local function forget_partial_entries()
  for _, field in ipairs(try('HKEYS', tally)) do
    local id = field:match('^partial:(.*)')
    for _, span in ipairs(id and header.spans or {}) do
      if after(span) < id and id <= through(span) then try('HDEL', tally, field) end
    end
  end
end

local function mark() return try('HSET', tally, 'format', '1') end

local entries = #header.counts
if entries == 0 or overlaps() then
  local fills = entries == 0 and #header.spans > 0
  -- WAIT covers only what this connection wrote, and entries that the tally has are acknowledged next.
  local marked = (fills or header.waits) and write_first(mark, 1, 0, 2)
  if length > 0 and not marked then write_first(mark, 1, 0, 2) end
  if is_error(marked) then return refused(marked) end
  if fills then
    add_spans(header.spans)
    forget_partial_entries()
  end
  return { entries == 0 and 'filled' or 'overlap', try('HGETALL', tally) }
end

-- The tally is written first: if that is refused, nothing may happen.
local marked = early_refusal('HLEN', tally) or seen and try('ZCARD', seen)
if not is_error(marked) then marked = write_first(mark, 1, #header.steps, 2) end
if is_error(marked) then return refused(marked) end

-- These are the entry's own fault, so the next entry may well apply.
local OWN_FAULTS = { ERR = true, NOTFLOAT = true, NOTINTEGER = true, OVERFLOW = true, SYNTAX = true, WRONGTYPE = true }
local letters, failures, cuts, ids = {}, {}, {}, #ARGV - entries
local function id_of(index) return padded(index > 0 and ARGV[ids + index] or '0-0') end

local step, at = 1, 2
for index, count in ipairs(header.counts) do
  local key, failure = seen and header.keys[index], ''
  local is_repeat = key and (tonumber(try('ZSCORE', seen, key)) or -1) >= header.forget_before
  if is_repeat then
    letters[index] = 'R'
  else
    letters[index], failure = run_entry(count, step, at)
  end
  step, at = skip_entry(count, step, at)
  if key and not is_repeat and letters[index] ~= 'F' then try('ZADD', seen, format('%d', header.now), key) end
  if failure ~= '' then
    failures[#failures + 1] = failure
    local is_partial = letters[index] == 'P'
    if is_partial then try('HSET', tally, 'partial:' .. id_of(index), failure) end
    local goes_on = header.passes_failures and OWN_FAULTS[failure] and header.stops:sub(index, index) ~= '1'
    local cut_end = goes_on and id_of(index) or through(header.spans[#header.spans])
    cuts[#cuts + 1] = id_of(is_partial and index or index - 1) .. ' ' .. cut_end
    if not goes_on then break end
  end
end
local spans = add_spans(#cuts > 0 and spans_without(cuts) or header.spans)

-- As rank_of in sink/tally.rs.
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
local finished, first_id, last_id = ARGV, ids + 1, #ARGV
if stream and #failures > 0 then
  finished = {}
  for index, letter in ipairs(letters) do
    if letter == 'D' or letter == 'R' then finished[#finished + 1] = ARGV[ids + index] end
  end
  first_id, last_id = 1, #finished
end
for first = first_id, stream and last_id or 0, 4000 do
  local reply = try('XACK', stream, header.group, unpack(finished, first, math.min(first + 3999, last_id)))
  is_acknowledged = is_acknowledged and not is_error(reply)
end
return { 'ran', pages, spans, table.concat(letters), table.concat(failures, '\n'), is_acknowledged and 1 or 0 }
