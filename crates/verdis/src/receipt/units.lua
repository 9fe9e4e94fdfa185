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
  -- Ids are global, so receipts live in database 0.
  local answer = use_database(0) or (mode == 'sequence' and sequence() or once())
  if trail_refusal then use_database(header.db) end
  return answer
end

local answers, units, steps = { 'many' }, header.units, header.steps
last, at = 0, 2
for number = 1, #units do
  unit, key = units[number], KEYS[number]
  first, last, caller = last + 1, last + unit[1], unit[2]
  header.fingerprint = unit[3] ~= '' and unit[3] or nil
  answers[number + 1] = answer_unit()
  if number == #units then break end
  for step = first, last do
    at = at + (steps[step] > 0 and steps[step] or steps[step] == 0 and 1 or 0)
  end
end
return units[2] and answers or answers[2]
