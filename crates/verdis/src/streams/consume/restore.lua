-- Notes on the stream's server how many pages the target's tallies have. Follows receipt/commands.lua.
--
-- KEYS[1] is the record. header.counts has a { field, pages, last id } per tally. Counts only rise,
-- unless header.resets is set or the record is of another target.
local record = KEYS[1]
local found = try('HMGET', record, 'format', 'target')
if is_error(found) then return { err = error_text(found) } end
if found[1] and found[1] ~= '1' then return {} end

if found[1] and (header.resets or found[2] ~= header.target) then
  for _, field in ipairs(try('HKEYS', record)) do try('HDEL', record, field) end
end
for _, count in ipairs(header.counts) do
  local stored = try('HGET', record, count[1])
  if count[2] > (type(stored) == 'string' and tonumber(stored:match('^%d+')) or 0) then
    local value = format('%d %s', count[2], count[3])
    local reply = try('HSET', record, 'format', '1', 'target', header.target, count[1], value)
    if is_error(reply) then return { err = error_text(reply) } end
  end
end
return {}
