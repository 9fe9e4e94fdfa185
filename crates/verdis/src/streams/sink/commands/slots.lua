-- Applies the entries of a page that belong to one slot of a Cluster. Follows entry.lua.
--
-- KEYS[1] holds the slot's marks: how many entries the job has applied there, and the last from each stream.
-- header.entries[n] is { stream, rank, number of commands }; ranks have one length and rise.
-- The answer is { 'ran', a letter per entry, error, count }, and ends at the first entry that fails.
-- An entry that has applied before gets the letter that it had, so a call is safe to send again.
local marks = KEYS[1]

local found = try('HMGET', marks, 'format', 'start', 'count')
if is_error(found) then return refused(found) end
if found[1] and found[1] ~= '1' then return { 'unreadable' } end
if found[2] and found[2] ~= header.start then return { 'left_over' } end
local count = tonumber(found[3]) or 0
if count < header.count then return { 'slot_behind' } end

-- If this first write is refused, nothing may happen.
local function mark() return try('HSET', marks, 'format', '1', 'start', header.start) end
local marked = early_refusal('HLEN', marks) or write_first(mark, 1, #header.steps, 2)
if is_error(marked) then return refused(marked) end

local letters, failure, last = {}, '', {}
local step, at = 1, 2
for index, entry in ipairs(header.entries) do
  local field, rank = 'last:' .. entry[1], entry[2]
  local failed_field = 'failed:' .. rank .. ':' .. entry[1]
  last[field] = last[field] or try('HGET', marks, field) or ''
  if rank > last[field] then
    letters[index], failure = run_entry(entry[3], step, at)
    if letters[index] ~= 'F' then last[field], count = rank, count + 1 end
    if letters[index] == 'P' then try('HSET', marks, failed_field, failure) end
  else
    failure = try('HGET', marks, failed_field) or ''
    letters[index] = failure == '' and 'D' or 'P'
  end
  if failure ~= '' then break end
  step, at = skip_entry(entry[3], step, at)
end

for field, rank in pairs(last) do try('HSET', marks, field, rank) end
count = format('%d', count)
try('HSET', marks, 'count', count)
if header.ttl then renew(marks) end
return { 'ran', table.concat(letters), failure, count }
