-- The short cut for the first copy of a lone script that is pasted in. It comes before header.lua, as
-- short_cut.lua does. The script's keys follow the session's, and `short_cut.rs` has the rest of the layout.
-- luacheck: read globals pasted

-- Whether it holds only strings, exact numbers, nils and short nests of lists, which MessagePack keeps well.
local function is_plain(value, depth)
  local kind = type(value)
  if kind == 'number' then return value < 2 ^ 53 and value > -2 ^ 53 end
  if kind ~= 'table' then return kind == 'string' or not value end
  if getmetatable(value) ~= nil then return false end
  for name, item in next, value do
    if type(name) ~= 'number' or type(item) ~= 'string' and (depth == 8 or not is_plain(item, depth + 1)) then
      return false
    end
  end
  return true
end

-- Set if the script has run here, and the full script must finish the call.
local outcome
if #ARGV[1] <= 2 then
  local try, key, words = redis.pcall, KEYS[1], ARGV
  local _, may_select = pcall(redis.acl_check_cmd, 'SELECT', words[6])
  if try('HGET', key, 'position') ~= words[2] or not may_select then return { 'unusual' } end
  if words[5] == 'EVAL' then
    if not redis.acl_check_cmd('HSET', key, '', '') then return { 'unusual' } end
  elseif try('HSET', key, 'position', words[3]) ~= 0 then
    return { 'unusual' }
  end

  local line
  local succeeded, result = xpcall(function()
    return (pasted({ unpack(KEYS, 2) }, { unpack(words, 8) }, redis, rawget(_G, 'server')))
  end, function(failure)
    for level = 3, 4 do
      line = line or select(2, pcall(error, '', level)):match(':(%d+):')
    end
    return failure
  end)
  try('SELECT', words[6])

  local answer = succeeded and is_plain(result, 0) and { 'ran', result or false }
  local kept = answer and cmsgpack.pack(words[3], answer)
  local added = kept and #kept < 2 ^ 20 and try('HSET', key, 'position', words[3], words[1], kept)
  if added == 2 then try('HDEL', key, 'position', words[1]) end
  if type(added) == 'number' then
    if words[4] ~= '' then try('HPEXPIRE', key, words[4], 'FIELDS', '3', 'format', 'position', words[1]) end
    return answer
  end

  outcome = { succeeded = succeeded, result = result, line = line }
  local has_ttl = words[4] ~= '' or nil
  words[1], words[2] = cjson.encode({
    mode = 'session', field = words[1], number = words[3], ttl = has_ttl and words[4], way = has_ttl and 'fields',
    db = tonumber(words[6]), resp3 = words[7] == '3' or nil, steps = { 1 }, scripts = true, lone = true,
  }), 'EVAL'
end
