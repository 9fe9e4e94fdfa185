-- Goes through the units of a call. Follows once.lua.
local function answer_unit()
  if trail_refusal then
    local refused = refusal(trail_refusal(first, last, at))
    if refused then return refused end
  end
  if mode == 'audit' then
    return refusal(early_refusal('XLEN', last_trail or KEYS[1] or ''))
      or { 'ran', table.concat((run_steps(first, last, at, record_write))) }
  end
  local answer = use_database(0) or (mode == 'sequence' and sequence() or once())
  if trail_refusal then use_database(header.db) end
  return answer
end

-- The short way for one command that has no receipt yet. Returns nil if it needs answer_unit.
-- It writes no marker: an earlier unit has shown that receipts can be written.
local function answer_command(size)
  if mode == 'once' and try('GET', key) or trail_refusal and trail_refusal(first, last, at) then return nil end
  local reply = try(unpack(ARGV, at, at + size - 1))
  local text, has_failed = encode(reply) or read_back(at), is_error(reply)
  if record_write and not has_failed then record_write(first, at) end
  if mode == 'once' then
    local kept = #text > header.max_bytes and bounded({ text }, text) or text
    store_receipt(compose(has_failed and is_clean and 'failed' or 'done', '-', conditions .. kept))
  end
  return text
end

local function allows_short_way()
  if full or header.scripts then return false end
  return mode == 'audit' or mode == 'once' and fingerprint and header.has_all_keys and header.db == 0 and not doubt()
end

local answers, units, steps, is_short = { 'many' }, header.units, header.steps, false
last, at = 0, 2
for number = 1, #units / 6 do
  local count
  count, caller, fingerprint, is_clean, may_supersede, conditions = unpack(units, number * 6 - 5, number * 6)
  key, first, last, fingerprint = KEYS[number], last + 1, last + count, fingerprint ~= '' and fingerprint
  local answer = is_short and count == 1 and steps[first] > 0 and answer_command(steps[first])
  if not answer then
    answer = answer_unit()
    is_short = is_short or #units > 6 and answer[1] == 'ran' and allows_short_way()
  end
  answers[number + 1] = answer
  for step = first, last do
    at = at + (steps[step] > 0 and steps[step] or steps[step] == 0 and 1 or 0)
  end
end

-- Last, since a full server takes any write that follows a removal. More go than have come.
if header.lasts and mode ~= 'look' and mode ~= 'audit' and not use_database(0) then
  local limit = format('%d', #units / 3 + 32)
  records().remove_overdue(limit)
  in_own_database(records().remove_overdue, limit)
end
return #units == 6 and answers[2] or answers
