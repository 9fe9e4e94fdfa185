-- The common call: the first copy of simple writes, on Redis 7 or later. It comes before header.lua, since
-- a JSON header and the functions below would cost as much as the write. `short_cut.rs` has the layout.
--
-- If anything is not as expected, it runs nothing and answers 'unusual'. The call then comes again in full.
if #ARGV[1] <= 2 then
  local try, type, keys, words = redis.pcall, type, KEYS, ARGV
  local key = keys[1]
  local answer
  if try('HGET', key, 'position') ~= words[2] then return { 'unusual' } end

  -- Lua rounds a counter past 2^53, so that is read back as text. SET's OK is passed on as 1, which is cheaper.
  if words[5] == '' then
    -- The record comes last. It cannot be refused once a write has passed, except by the ACL.
    if not redis.acl_check_cmd('HSET', key, '', '') then return { 'unusual' } end
    local name = words[6]
    answer = try(name, keys[2], unpack(words, 7))
    local kind = type(answer)
    if kind == 'number' and (answer >= 2 ^ 53 or answer <= -2 ^ 53) then
      answer = name == 'HINCRBY' and try('HGET', keys[2], words[7]) or try('GET', keys[2])
      answer = type(answer) == 'string' and answer
    elseif kind == 'table' then
      answer = answer.ok and name == 'SET' or { 'ran', answer }
    end
  else
    -- The position comes first, so that a full server or a replica refuses the call as a whole.
    if try('HSET', key, 'position', words[3]) ~= 0 then return { 'unusual' } end
    local runs, unpack, at, last = cjson.decode(words[5]), unpack, 6, 1
    answer = { 'ran' }
    for run = 1, #runs, 2 do
      local name, size, first = words[at], runs[run + 1], last + 1
      at, last = at + 1, last + runs[run]
      for place = first, last do
        local reply
        if size == 0 then
          reply = try(name, keys[place])
        elseif size == 1 then
          reply = try(name, keys[place], words[at])
        else
          reply = try(name, keys[place], unpack(words, at, at + size - 1))
        end
        if name == 'SET' then
          reply = reply and (reply.ok and true or reply)
        elseif type(reply) == 'number' and (reply >= 2 ^ 53 or reply <= -2 ^ 53) then
          reply = name == 'HINCRBY' and try('HGET', keys[place], words[at]) or try('GET', keys[place])
          reply = type(reply) == 'string' and reply
        end
        answer[place], at = reply, at + size
      end
    end
  end

  local added = try('HSET', key, 'position', words[3], words[1], cmsgpack.pack(words[3], answer))
  if added == 2 then
    -- The call itself has removed the key, and a new one without a lifetime must not stay.
    try('HDEL', key, 'position', words[1])
  elseif type(added) ~= 'number' then
    if words[5] == '' and type(answer) == 'table' and answer[2].err then return { 'unusual' } end
  elseif words[4] ~= '' then
    try('HPEXPIRE', key, words[4], 'FIELDS', '3', 'format', 'position', words[1])
  end
  return answer
end
