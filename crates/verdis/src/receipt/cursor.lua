-- Runs commands if a sequence's cursor names their predecessor. Follows receipt.lua.
local function sequence()
  local cursor = try('HMGET', key, 'format', 'position', header.number)
  if is_error(cursor) then return refusal(cursor) end
  if cursor[1] and cursor[1] ~= '1' then return { 'unreadable' } end
  local position = tonumber(cursor[2]) or 0
  if position >= header.number then
    local receipt = cursor[3] and parse(cursor[3])
    if not receipt then return { 'released' } end
    return receipt.fingerprint == header.fingerprint and repeat_answer(receipt) or { 'mismatch' }
  end
  if position ~= header.previous then return { 'gap' } end
  local why = position == 0 and doubt()
  if why then return { 'unproven', why } end
  local answer = apply(function(text)
    return try('HSET', key, 'format', '1', 'position', header.number, header.number, text)
  end, '-')
  if answer[1] == 'ran' then
    try('PEXPIRE', key, ttl)
    for _, field in ipairs(try('HKEYS', key)) do
      if (tonumber(field) or math.huge) <= header.release then try('HDEL', key, field) end
    end
  end
  return answer
end

